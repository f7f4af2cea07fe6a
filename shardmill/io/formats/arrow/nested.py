"""Arrow's nested data, as Parquet and JSON hold it, to flat columns."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.core.columns import Column, offsets_of
from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Ints
from shardmill.core.schema import FLOATS, UNKNOWN, ColumnType, Schema
from shardmill.io.formats.bad_records import Faults, misfit
from shardmill.io.formats.shaping import shape_rows, wrong_lengths
from shardmill.io.formats.text.values import EMPTY


def leaves(table: pa.Table | pa.RecordBatch) -> dict[str, pa.Array]:
    """A struct's fields become `outer.inner`, and a list of structs a list for each field."""
    found: dict[str, pa.Array] = {}
    for name, array in zip(table.schema.names, table.columns, strict=True):
        whole = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        found.update(_leaves(name, whole))
    return found


def _leaves(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(array, pa.ExtensionArray):
        yield from _leaves(name, array.storage)
    elif pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", child)
    elif _is_list(array.type) and pa.types.is_struct(array.type.value_type):
        offsets = pa.array(offsets_of(_lengths(array)))
        for leaf, items in _leaves(name, array.flatten()):
            yield leaf, pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null())
    else:
        yield name, array


def infer_type(array: pa.Array) -> ColumnType | None:
    """None if no column can hold it. Lists of numbers that all have one length are tensors."""
    shape: list[int | None] = []
    while _is_list(array.type):
        lengths = _lengths(array.drop_null())
        size = getattr(array.type, "list_size", None)
        if size is None and len(lengths):
            usual = int(np.bincount(lengths).argmax())
            if shape or (usual > 1 and (lengths == usual).all()):
                size = usual or None
        shape.append(size)
        array = array.flatten()
    if pa.types.is_null(array.type):
        return UNKNOWN if shape else EMPTY
    try:
        dtype = ColumnType.of(_plain_type(array.type)).dtype
    except DataError:
        return None
    if None in shape[1:]:
        return ColumnType(dtype, UNKNOWN.shape)
    return ColumnType(dtype, (None,) if dtype == "bytes" and len(shape) == 1 else tuple(shape))


def batch_misfits(arrays: dict[str, pa.Array], types: Schema) -> Faults:
    """The rows in which one of the columns in `types` cannot be read."""
    faults: Faults = {}
    for name, kind in types.items():
        faults = misfits(name, arrays[name], kind) | faults
    return faults


def misfits(name: str, array: pa.Array, kind: ColumnType) -> Faults:
    """The rows that do not have the shape of `kind`, or have a hole."""
    if not _is_list(array.type):
        return {}
    faults: Faults = {}

    def note(rows: Ints, finding: str, sizes: Ints) -> None:
        for row, size in zip(rows.tolist(), sizes.tolist(), strict=True):
            faults.setdefault(row, ("wrong length", misfit(name, kind, finding.format(size))))

    count, owners, depth = len(array), np.arange(len(array)), 0
    while _is_list(array.type):
        lengths = _lengths(array)
        if 0 < depth < len(kind.shape):
            wrong = lengths != kind.shape[depth]
            note(owners[wrong], "holds a list of {} values", lengths[wrong])
        array, owners, depth = array.flatten(), np.repeat(owners, lengths), depth + 1
    has_holes = array.null_count and kind.dtype not in FLOATS
    for row in np.unique(owners[np.asarray(array.is_null())] if has_holes else []):
        faults.setdefault(int(row), ("wrong type", f"{name!r} has a null inside a list"))
    totals = np.bincount(owners, minlength=count)
    wrong = wrong_lengths(kind, totals)
    note(np.flatnonzero(wrong), "holds {} values", totals[wrong])
    return faults


def to_column(array: pa.Array, kind: ColumnType) -> Column:
    """Rows without `misfits`, in the shape of `kind` but still with their own dtype."""
    if array.null_count == len(array):
        return Column.missing(kind, len(array))
    if not _is_list(array.type):
        return Column.from_arrow(array.cast(_plain_type(array.type)))
    present, offsets = np.asarray(array.is_valid()), np.arange(len(array) + 1)
    while _is_list(array.type):
        offsets, array = offsets_of(_lengths(array))[offsets], array.flatten()
    if array.null_count and kind.dtype in FLOATS:  # pandas writes a NaN in a list as null.
        array = (array if pa.types.is_floating(array.type) else array.cast(pa.float64())).fill_null(
            np.nan
        )
    items = to_column(array, ColumnType(kind.dtype))
    return shape_rows(ColumnType(items.dtype, kind.shape), items.values, np.diff(offsets), present)


def _is_list(arrow: pa.DataType) -> bool:
    kinds = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    return isinstance(arrow, kinds) and not pa.types.is_map(arrow)


def _lengths(lists: pa.Array) -> Ints:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def _plain_type(arrow: pa.DataType) -> pa.DataType:
    if pa.types.is_decimal(arrow):
        return pa.int64() if arrow.scale <= 0 else pa.float64()
    return arrow.value_type if pa.types.is_dictionary(arrow) else arrow
