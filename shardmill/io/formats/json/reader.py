"""JSON Lines: one object on each line. Nested objects give columns such as `user.id`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Ints
from shardmill.core.schema import UNKNOWN, ColumnType, Schema
from shardmill.io.formats.arrow import nested
from shardmill.io.formats.bad_records import Faults, ignore, unknown_column
from shardmill.io.formats.format import Chunk, Input, Piece, Request, sound_rows
from shardmill.io.formats.json.objects import Route, fields_at, object_lines, parse_objects, routes
from shardmill.io.formats.text.lines import LineFormat, whole_piece
from shardmill.io.formats.text.text_files import Lines, matches
from shardmill.io.formats.text.values import EMPTY, ISO_DATE, parse_column
from shardmill.io.formats.unify import common_type
from shardmill.spec.source import SourceSpec

_MAX_SAMPLE_PARTS = 200  # Bad lines cut a block into parts, and each takes a call to parse.
_TIMESTAMP, _TEXT = ColumnType("timestamp"), ColumnType("bytes")


class JsonLinesFormat(LineFormat):
    has_header = False

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._routes: set[Route] = set()  # Sampled, since a dot in a name may be part of a key.

    def schema(self, source: Input, sample_bytes: int) -> Schema:
        votes: dict[str, Counter[ColumnType]] = defaultdict(Counter)
        for (lines,) in self.lines(whole_piece(source), ignore, min(sample_bytes, 4 << 20)):
            strings, rows, _ = object_lines(lines)
            if not len(rows) and not lines.first_line and matches(strings, r"^\s*[\[{]")[0]:
                raise DataError(
                    f"{source.path} is not JSON Lines: save each object on a line of its own"
                )
            parts = parse_objects(strings, rows, None, others=True)
            for part, table in islice(parts, _MAX_SAMPLE_PARTS):
                if isinstance(table, pa.Table):
                    found = _by_name(routes(table.schema))
                    self._routes.update(found.values())
                    for name, array in nested.leaves(table).items():
                        if kind := _infer_type(array, found[name], strings, part):
                            votes[name][kind] += len(array) - array.null_count
            if lines.data_offset + lines.bounds[-1] >= sample_bytes:
                break
        return {name: _elect(counted) for name, counted in votes.items()}

    def read(self, piece: Piece, request: Request) -> Iterator[Chunk]:
        known = _by_name(sorted(self._routes, key=repr))
        fields = fields_at(
            dict(
                _field(known.get(name, tuple(name.split("."))), kind)
                for name, kind in request.columns.items()
            )
        )
        for (lines,) in self.lines(piece, request.reject, request.batch_bytes):
            yield _decode(lines, fields, piece.input.path, request)


def _by_name(found: Iterator[Route] | list[Route]) -> dict[str, Route]:
    return {".".join(key for key in route if key is not None): route for route in found}


def _field(route: Route, kind: ColumnType) -> tuple[Route, pa.DataType]:
    """Where a column lies, and the type to parse its values as."""
    special = {"bytes": pa.large_string(), "timestamp": pa.large_string(), "float16": pa.float32()}
    lists = (None,) * (len(kind.shape) - route.count(None))
    return (*route, *lists), special.get(kind.dtype) or ColumnType(kind.dtype).arrow


def _infer_type(array: pa.Array, route: Route, strings: pa.Array, rows: Ints) -> ColumnType | None:
    kind = nested.infer_type(array)
    if kind == _TEXT and (matches(array, f"^{ISO_DATE}$") == np.asarray(array.is_valid())).all():
        return _TIMESTAMP
    if kind and kind.dtype == "timestamp" and kind.shape:
        return _as_list(ColumnType("bytes", kind.shape))
    if kind and kind.dtype == "float64":
        numbers = pc.list_flatten(array, recursive=True) if kind.shape else array
        if (pc.max(numbers).as_py() or 0) >= 1 << 63:
            # Arrow rounds ids that pass int64 to floats, where they collide.
            exact = ColumnType("uint64", kind.shape)
            fields = fields_at(dict([_field(route, exact)]))
            part, table = next(parse_objects(strings, rows, fields, others=False))
            kind = exact if len(part) == len(rows) and isinstance(table, pa.Table) else kind
    # A list of objects is never a tensor.
    return _as_list(kind) if kind and None in route and kind.width else kind


def _elect(votes: Counter[ColumnType]) -> ColumnType:
    """The type that holds the commonest one, and as many of the others as it can."""
    elected = EMPTY
    for kind, _ in votes.most_common():
        if {elected, kind} == {_TIMESTAMP, _TEXT}:
            elected = _TEXT
        elif elected.shape and kind.shape:  # Lists of two lengths.
            elected = common_type(elected, kind) or common_type(_as_list(elected), kind) or elected
        else:
            elected = common_type(elected, kind) or elected
    return _as_list(elected) if votes[UNKNOWN] and elected.shape and elected.width else elected


def _as_list(kind: ColumnType) -> ColumnType:
    return ColumnType(kind.dtype, (None, *kind.shape[1:]))


def _decode(lines: Lines, fields: pa.Schema, path: str, request: Request) -> Chunk:
    strings, candidates, faults = object_lines(lines)
    parsed, parts = [candidates[:0]], [nested.leaves(fields.empty_table())]
    for rows, table in parse_objects(strings, candidates, fields, others=request.strict):
        if isinstance(table, tuple):
            faults[int(rows[0])] = table
            continue
        parsed.append(rows)
        parts.append(nested.leaves(table))
        for name in sorted(parts[-1].keys() - request.known.keys()):
            for row in rows[np.asarray(parts[-1][name].is_valid())].tolist():
                faults.setdefault(row, unknown_column(name))
    rows = np.concatenate(parsed)
    columns = {}
    misfits: Faults = {}
    wanted = {name: kind for name, kind in request.columns.items() if name in parts[0]}
    arrays = {name: pa.concat_arrays([part[name] for part in parts]) for name in wanted}
    for name, kind in wanted.items():
        misfits = nested.misfits(name, arrays[name], kind) | misfits
    faults = _renumber(misfits, rows) | faults
    kept = sound_rows(len(rows), misfits)
    rows = rows[kept]
    for name, kind in wanted.items():
        array = arrays[name].take(kept) if misfits else arrays[name]
        if kind == _TIMESTAMP:
            columns[name], wrong = parse_column(name, array, kind, None, declared=True)
            faults = _renumber(wrong, rows) | faults
        else:
            columns[name] = nested.to_column(array, kind)
    request.reject_rows(faults, partial(lines.bad, path))
    chunk = Chunk(columns, rows + lines.first_line, lines.offsets[rows], lines.progress)
    return chunk.take(np.flatnonzero(~np.isin(rows, list(faults))))


def _renumber(faults: Faults, rows: Ints) -> Faults:
    return {int(rows[index]): fault for index, fault in faults.items()}
