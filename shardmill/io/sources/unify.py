"""One schema for files whose own schemas differ a little, and columns brought to it."""

import numpy as np

from shardmill.columns import Column
from shardmill.errors import DataError
from shardmill.schema import FLOATS, INTEGERS, UNKNOWN, ColumnType, Schema

_NUMBERS = (*INTEGERS, *FLOATS)


def unify(schemas: dict[str, Schema], declared: Schema) -> tuple[Schema, dict[str, str]]:
    """The schema that holds every file's columns, and the path that each type came from."""
    unified: Schema = {}
    origins: dict[str, str] = {}
    for path, schema in schemas.items():
        for name, kind in schema.items():
            known = unified.get(name)
            common = declared.get(name) or (kind if known is None else _common(known, kind))
            if common is None:
                raise DataError(
                    f"column {name!r} is {known} in {origins[name]}, but {kind} in {path}; "
                    "if one type can hold both, declare it under source.schema"
                )
            if common != known:
                unified[name], origins[name] = common, path
    for name, kind in unified.items():
        if kind.shape == UNKNOWN.shape:
            unified[name] = ColumnType(kind.dtype, (None,))
    return unified | declared, origins | dict.fromkeys(declared, "source.schema")


def _common(left: ColumnType, right: ColumnType) -> ColumnType | None:
    if UNKNOWN.shape in (left.shape, right.shape):
        return right if left.shape == UNKNOWN.shape else left
    dtype = left.dtype
    if left.dtype != right.dtype:
        if left.dtype not in _NUMBERS or right.dtype not in _NUMBERS:
            return None
        dtype = np.promote_types(left.dtype, right.dtype).name
    for kind, other in ((left, right), (right, left)):
        if _fits_shape(other, kind):
            return ColumnType(dtype, kind.shape)
    return None


def _fits_shape(found: ColumnType, wanted: ColumnType) -> bool:
    as_items = (found.shape, found.shape[1:])
    return found.shape == wanted.shape or (wanted.is_list and wanted.item_shape in as_items)


def conform(column: Column, wanted: ColumnType) -> Column:
    """`column` as `wanted`. Raises ValueError where that would change a value.

    Floats may be rounded to a narrower float type, since only a declaration can ask for that.
    """
    if column.type == wanted:
        return column
    if column.valid is not None and not column.valid.any():
        return Column.missing(wanted, len(column))
    column = _reshape(column, wanted)
    if column.dtype == wanted.dtype:
        return column
    if column.dtype not in _NUMBERS or wanted.dtype == "bytes":
        raise ValueError("the types do not match")
    with np.errstate(invalid="ignore", over="ignore"):
        values = column.values.astype(wanted.numpy)
        changed = (values.astype(column.values.dtype) != column.values) | (values != column.values)
    if column.valid is not None and column.splits is None:
        changed[~column.valid] = False
    if changed.any() and not (column.dtype in FLOATS and wanted.dtype in FLOATS):
        raise ValueError(f"it cannot hold {column.values[changed][0]}")
    return Column(wanted.dtype, values, column.valid, column.splits)


def _reshape(column: Column, wanted: ColumnType) -> Column:
    found = column.type
    if found.shape == wanted.shape:
        return column
    if found.is_list and not wanted.is_list:
        sizes = np.diff(column.splits) * found.width
        valid = sizes > 0
        if (sizes[valid] != wanted.width).any():
            raise ValueError(f"a row has {sizes[valid & (sizes != wanted.width)][0]} values")
        if not valid.any():
            return Column.missing(wanted, len(column))
        items = column.values.reshape((int(valid.sum()), *wanted.item_shape))
        rows = np.maximum(np.cumsum(valid) - 1, 0)
        return Column(column.dtype, items[rows], None if valid.all() else valid)
    if found.is_list or not _fits_shape(found, wanted):
        raise ValueError("the shapes do not match")
    length = found.width // wanted.width
    present = np.ones(len(column), bool) if column.valid is None else column.valid
    items = column.values[present].reshape((int(present.sum()) * length, *wanted.item_shape))
    return Column(column.dtype, items, column.valid, np.r_[0, np.cumsum(present)] * length)
