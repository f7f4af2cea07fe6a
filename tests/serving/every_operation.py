"""Columns full of awkward values, and features that use every operation on them."""

import numpy as np
import pyarrow as pa

from shardmill.core.schema import ColumnType

_FLOATS = [0.0, -0.0, 0.1, 0.7, 1.0, -1.0, 2.5, -7.25, 3.0, 49.0, 1e9, np.nan, np.inf, -np.inf]
_TOKENS = [
    b"",
    b"a\nb",
    b"\r",
    b"\xff",
    b"a",
    b"a\0",
    b"b",
    "é ü".encode(),
    "\ufeffİ ΟΔΟΣ É\uffff".encode(),
    b"A\xc3\x89\xed\xa0\x80",
    b" a\x85\xa0b\v c " * 9,
]

# Name -> (type, the values that rows are made of, whether a row can be missing).
COLUMNS = {
    "x": ("float64", _FLOATS, True),
    "y": ("float32", _FLOATS, False),
    "half": ("float16", [0.1, -2.0, 65504.0, np.nan], False),
    "i": ("int64", [0, 1, -1, 7, -12, 4_000_000_002, 2**53 + 1], True),
    "small": ("int8", [-128, -3, 0, 5, 127], False),
    "id": ("uint64", [0, 3, 2**63, 2**64 - 1], True),
    "count": ("uint32", [0, 2, 2**32 - 1], False),
    "flag": ("bool", [False, True], True),
    "k": ("bytes", _TOKENS, True),
    "word": ("bytes", _TOKENS, False),
    "at": ("timestamp", [-1, 0, 1_600_000_000_123_456_789, 1_700_003_000 * 10**9], True),
    "t": ("float32[2, 3]", _FLOATS, True),
    "image": ("uint8[2, 3]", [0, 1, 128, 255], False),
    "pair": ("bytes[2]", _TOKENS, True),
    "l": ("float64[?]", _FLOATS, True),
    "ks": ("bytes[?]", _TOKENS, True),
    "ids": ("int32[?]", [0, 1, 2, -5], True),
    "points": ("float32[?, 2]", _FLOATS, True),
}

_GROUPS = [
    "x", "y, per=k", "x, per=[i, flag]", "y, per=x", "i, per=[id, at]", "l", "l, per=ks",
    "l, per=[k, ks]", "t, elementwise=True", "t, axis=1, per=k", "points, axis=1, per=word",
    "image[:, 0], per=pair", "y, per=word, unseen=-3",
]  # fmt: skip
_ROWS = ["l", "ids", "t", "image, axis=0", "t, axis=-1", "points, axis=0", "points, axis=1"]
_REDUCTIONS = ["sum", "mean", "std", "min", "max", "median", "distinct"]
_STATISTICS = ["count", "sum", "min", "max", "mean", "var", "std", "median"]
_PLAIN = """
    x // y; x % y; x ** y; x / y; x * y - half; y / 49 * 49 == y; y * 0; -x; 1 // y; y // 0.1
    i + small; i * small; i // small; i % small; small // 100; count - 1; ids % small; t * [1, 2, 3]
    l * x; l + ids; points - y; abs(i); abs(t); log1p(x); sqrt(l); rescale(image); rescale(id)
    clip(x, y, 2); clip(t, high=y); clip(i, -5, small); is_nan(t); cast(y, "float16")
    cast(x * 3, "float64"); cast(i, "bytes"); cast(x, "bool"); cast(small / 2, "int8")
    cast(count, "uint64"); cast(abs(small), "uint16"); cast(id, "float32")
    x < y; y == 0.1; i >= count; flag != (y > 0); k == word; k != "a"; k < word; pair >= word
    ks > "a"; at > "2021-01-01"; not flag; flag and x > 0; flag or x > 0; l > 0 and ids > 0
    any(t > 2); all(l > 0); where(flag, x, i); where(t > 0, t, y); k if flag else word
    where(l > 0, ks, "low"); is_missing(x); is_missing(l); is_missing(t); fill_missing(x, mean(x))
    fill_missing(k, "?"); fill_missing(t, y); fill_missing(l, x); fill_missing(ks, "")
    fill_missing(points, [1, 2]); x in [0, 0.1]; k not in ["", b"\\xff"]; i in []; id in [3]
    lookup(k, ["a", "\\r"]); lookup(ids, {1: "one"}, default=""); lookup(y, {0.7: 1.5})
    lookup(word, {"a": [1, 2]}, default=[0, 0]); vocabulary(k); vocabulary(word, oov_buckets=5)
    vocabulary(ks, top_k=2, oov_buckets=3, per=k); vocabulary(i, min_count=9999); vocabulary(id)
    vocabulary(pair, per=small); vocabulary(small, top_k=2, oov_buckets=9); vocabulary(flag)
    vocabulary(tokens(k)); one_hot(vocabulary(word)); one_hot(ids, 2); one_hot(hash_bucket(k, 3))
    hash_bucket(i, 1000003); hash_bucket(pair, 7); cross(k, i, flag)
    cross(ks, word, num_buckets=99)
    tokens(word); length(k); length(l); length(t); length(tokens(k)); reshape(t, [3, 2])
    reshape(points, -1); t[::-1, 1]; l[:2]; points[:1, 0]; pair[1]; hour(at); weekday(at)
    hour(i, "us"); weekday(small * 40000.5); min_max(y, -1, 1, clip=True); 7; "text"
    min_max(x, per=k, unseen="global"); quantiles(y, 4); quantiles(l, [0.1, 0.9], per=ks)
    quantiles(t, 3, elementwise=True, per=k); bucketize(y, boundaries=[0, 0.7, 3])
    mean((y - mean(y)) ** 2) + x; z_score(z_score(y, per=word), per=vocabulary(k))
    l[-1]; ks[1]; points[-2]; points[0, 1]; l[-2:]; ks[::-1]; ids[1:-1]; points[::2, 1]
    stack(x, y, i); stack(k, word); stack(id, id); stack(half); stack(flag, x > 0); stack(at, at)
    pad(l, 2); pad(ks, 4, side="start"); pad(ids, 2, i); pad(points, 3, [1, 2]); pad(image, 1)
    pad(stack(id, id), 3); pad(l > 0, 2, False); concat(l, x, ids); concat("<s>", ks, pair)
    concat(t, image); concat(points, [1, 2]); concat(pair, word); concat(ks); row_sum(l > 0)
    row_max(l > 0); row_min(stack(id, id)); row_max(stack(at, at)); row_min(stack(half, half))
    log(x); exp(t); sin(x); cos(l); floor(x); ceil(t); floor(i); round(l); round(i, -1)
    cast(round(x, 1), "float64"); cast(round(t, -1), "float64"); minimum(x, y); maximum(l, small)
    lower(k); lower(pair); strip(ks); replace(k, r"(\\pL)|^$", r"<\\1>"); replace(pair, "", "é")
    matches(k, r"^.$"); matches(ks, r"(?i)É|\\bb"); extract(k, r"(\\S+)\\s"); extract(ks, "(.)")
    tokens(k, sep=" "); tokens(word, sep=b"\\xa0b"); ngrams(ks, 2); ngrams(ids, 3); ngrams(pair, 1)
    year(at); month(i, "ns"); day(at, tz="Asia/Kolkata"); day_of_year(ids * 9999999); minute(at)
    hour(at, tz="Europe/Zurich"); weekday(image * 9e6, tz="UTC"); hour(at - 0); hour(max(at))
    at + duration("90m"); at - clip(x, -1, 1) * 1e9; fill_missing(at, "31 Jan 2024"); at > small
    maximum(at, median(at)); id > i; id == 18446744073709551615; id in [-1, 9223372036854775808]
    cast(id, "bytes"); hash_bucket(fill_missing(id, 0), 9); where(flag, 7, id); vocabulary(at)
    hash_bucket(at, 5); at - "2020-01-01"; vocabulary(ks, over=[k, word], reserve=2)
    z_score(l, over=[x, y]); one_hot(vocabulary(i, min_count=9999, oov_buckets=2, reserve=3))
    i == max(i); min(id, per=k); max(at, per=ks, unseen=0); min(i, per=id, over=[i, small]) < i
    i <= median(i); id == quantiles(id, 4, per=k)[-1]; bucketize(id, 3); bucketize(at, 2, per=k)
    bucketize(i, boundaries=[0, 9007199254740993])
    row_distinct(ks); row_distinct(pair); row_distinct(stack(id, id)); row_distinct(l > 0)
    chunks(l, 2); chunks(ks, 2); chunks(ids, 2, i); chunks(points, 2, [1, 2]); chunks(image, 3)
    l[l > 0]; ks[ids > 0]; points[ks != "a"]; t[t[:, 0] > 0]; pair[[True, False] == flag]
"""
EXPRESSIONS = [
    *COLUMNS,
    *(text.strip() for line in _PLAIN.strip().splitlines() for text in line.split(";")),
    *(f"{_STATISTICS[place % 8]}({group})" for place, group in enumerate(_GROUPS)),
    *(f"{name}({group})" for name in ("z_score", "min_max") for group in _GROUPS),
    *(f"row_{name}({rows})" for name in _REDUCTIONS for rows in _ROWS),
    *(f"robust_scale({group})" for group in _GROUPS[::3]),
    *(f"bucketize({group}, num_buckets=5)" for group in _GROUPS[1::2]),
]
FEATURES = {f"f{place}": text for place, text in enumerate(EXPRESSIONS)}


def make_table(rows, seed, *, pool=slice(None), floats=(), tokens=()):
    """Lists in one row are equally long, unless they are missing. `pool` limits the values."""
    random = np.random.default_rng(seed)
    lengths, arrays = random.integers(0, 4, rows), {}
    for name, (text, values, optional) in COLUMNS.items():
        kind = ColumnType.parse(text)
        extra = floats if values is _FLOATS else tokens if values is _TOKENS else ()
        choices = np.array([*values[pool], *extra], kind.numpy)
        cells = [
            None
            if optional and random.random() < 0.2
            else choices[random.integers(0, len(choices), shape or 1)].tolist()
            for length in lengths
            for shape in [tuple(length if size is None else size for size in kind.shape)]
        ]
        cells = cells if kind.shape else [cell and cell[0] for cell in cells]
        arrays[name] = pa.array(cells, kind.arrow)
    return pa.table(arrays)
