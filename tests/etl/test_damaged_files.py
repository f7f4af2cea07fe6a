"""Under quarantine, damage counts by its size, and no row of a damaged stream is committed."""

import bz2
import gzip
import io
import json
import lzma
import random
import zipfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import DataError
from shardmill.etl.counts import RowCounts
from shardmill.etl.read.bad_rows import count_losses
from shardmill.etl.read.batches import read_chunks
from shardmill.io.sources.source import Source
from shardmill.spec.source import SourceSpec
from tests.sources.reading import frame, write

ROWS = 600


def zipped(content):
    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("a.csv"), content, zipfile.ZIP_DEFLATED)
    return saved.getvalue()


def example(value):
    """A tf.train.Example whose `v` is four bytes."""
    return b"\n\x0f\n\x0d\n\x01v\x12\x08\n\x06\n\x04" + value.to_bytes(4)


def saved_by(save, table):
    save(table, saved := io.BytesIO())
    return saved.getvalue()


FORMATS = {
    "csv": lambda values: "".join(f"{value}\n" for value in ["v", *values]).encode(),
    "jsonl": lambda values: "".join(f'{{"v": {value}}}\n' for value in values).encode(),
    "json": lambda values: json.dumps([{"v": value} for value in values]).encode(),
    "txt": lambda values: "".join(f"{value}\n" for value in values).encode(),
    "tfrecord": lambda values: b"".join(frame(example(value)) for value in values),
    "npy": lambda values: saved_by(lambda array, file: np.save(file, array), np.array(values)),
    "parquet": lambda values: saved_by(pq.write_table, pa.table({"v": values})),
}
CODECS = {
    "gz": lambda content: gzip.compress(content, mtime=0),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
STREAMS = ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "jsonl.gz", "txt.gz", "tfrecord.gz"]


def shards(folder, suffix, count=4):
    """Files of equal length. Returns the first one's path."""
    kind, _, codec = suffix.partition(".")
    for number in range(count):
        values = random.Random(number).sample(range(10**8, 10**9), ROWS)
        write(folder / f"{number}.{suffix}", CODECS.get(codec, bytes)(FORMATS[kind](values)))
    return folder / f"0.{suffix}"


def cut_to_a_third(path):
    write(path, path.read_bytes()[: path.stat().st_size // 3 | 1])


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]


def quarantined(folder):
    """The source's types, the rows kept of each file, and the number of records counted as bad."""
    source, inputs = Source.open(SourceSpec(files=folder))
    counts, kept = RowCounts(), Counter()
    pieces = [piece for file in inputs for piece in source.cut(file, 1000)]
    for group in read_chunks(source, pieces, source.schema, strict=True, reject=counts.reject):
        for file, chunk in group:
            kept[file.ordinal] += len(chunk.records)
    counts.read += kept.total()
    count_losses(counts, inputs)
    assert counts.read == kept.total() + counts.rejected.total()
    return source.schema, [kept[file.ordinal] for file in inputs], counts.rejected.total()


@pytest.mark.parametrize("suffix", [*STREAMS, "csv.zst", "json", "tfrecord", "npy", "parquet"])
def test_a_file_cut_to_a_third_counts_as_what_is_lost(tmp_path, suffix):
    cut_to_a_third(shards(tmp_path, suffix))
    _, (kept, *others), bad = quarantined(tmp_path)
    assert others == [ROWS] * 3
    assert kept + bad == pytest.approx(ROWS, rel=0.05)
    assert kept == 0 or "." not in suffix


@pytest.mark.parametrize("suffix", STREAMS)
def test_a_flipped_bit_costs_its_file_and_changes_no_type(tmp_path, suffix):
    path = shards(tmp_path, suffix)
    content, (schema, _, _) = path.read_bytes(), quarantined(tmp_path)
    for at in [1, 60, 75, *range(200, len(content) - 100, len(content) // 8)]:
        write(path, flipped(content, at))
        found, kept, bad = quarantined(tmp_path)
        assert (found, kept) == (schema, [0, ROWS, ROWS, ROWS]), at
        assert bad > 0.95 * ROWS


def test_a_large_garbled_stream_gives_the_dataset_no_column(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.io.formats.damage._MAX_PLANNED_BYTES", 0)
    for name in "abc":
        content = gzip.compress(b"id,v\n1,2\n3,4\n", compresslevel=0)
        write(tmp_path / f"{name}.csv.gz", content.replace(b"id,v", b"id,w", name == "a"))
    spec = shardmill.Spec(source={"files": tmp_path}, output={"path": "x"}, on_error="quarantine")
    assert list(Source.open(spec.in_job(spec.source))[0].schema) == ["id", "v"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "tfrecord"])
def test_a_run_of_zeros_counts_by_its_size(tmp_path, suffix):
    path = shards(tmp_path, suffix)
    content = path.read_bytes()
    third = len(content) // 3
    write(path, content[:third] + bytes(third) + content[2 * third :])
    _, (kept, *_), bad = quarantined(tmp_path)
    assert (kept, bad) == pytest.approx((2 * ROWS / 3, ROWS / 3), rel=0.05)


def test_a_cut_file_of_unknown_length_counts_as_half_lost(tmp_path):
    cut_to_a_third(shards(tmp_path, "tfrecord", count=1))
    _, (kept,), bad = quarantined(tmp_path)
    assert bad == pytest.approx(kept, abs=1)


def test_zeros_after_gzip_are_padding(tmp_path):
    path = shards(tmp_path, "csv.gz", count=1)
    write(path, path.read_bytes() + bytes(100_000))
    assert quarantined(tmp_path)[1:] == ([ROWS], 0)


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_run_refuses_the_loss_until_max_bad_share_allows_it(tmp_path, is_joined):
    cut_to_a_third(shards(tmp_path / "raw", "csv.gz"))
    spec = {
        "source": {"files": tmp_path / "raw"},
        "features": {"v": "v", "z": "z_score(v)"},
        "on_error": "quarantine",
        "output": {"path": tmp_path / "out"},
    }
    if is_joined:
        spec["source"] = {"files": shards(tmp_path / "left", "csv").parent}
        spec["join"] = {"right": {"files": tmp_path / "raw", "by": "v"}}
        spec["features"] = {"v": "v", "matched": "not is_missing(right.v)"}
    with pytest.raises(DataError, match=r"[56]\d\d of 2\d{3} records.*max_bad_share.*0.csv.gz"):
        shardmill.run(spec | {"max_bad_share": 0.2}, workers=1)
    manifest = shardmill.run(spec | {"max_bad_share": 0.3}, workers=1)
    assert sum(manifest.rows.written.values()) == (4 if is_joined else 3) * ROWS
    (saved,) = (tmp_path / "out/quarantine").iterdir()
    assert json.loads(saved.read_text())["cause"] == "damaged compressed stream"


def test_a_lone_damaged_stream_is_named_as_the_cause(tmp_path):
    path = shards(tmp_path / "raw", "csv.gz", count=1)
    write(path, flipped(path.read_bytes(), 500))
    spec = {"source": {"files": path}, "features": {"n": "vocabulary(v)"}}
    for policy in ("fail", "quarantine"):
        with pytest.raises(DataError, match=r"0.csv.gz.*damaged compressed stream"):
            shardmill.run(spec | {"on_error": policy, "output": {"path": tmp_path / "out"}})
