"""Mutated records and files against protobuf and Python's csv. Run with NUMBA_BOUNDSCHECK=1.

We may refuse what protobuf accepts, but whatever we accept must have protobuf's values.
"""

import csv
import io
import random
import struct

import numpy as np
from google.protobuf.message import DecodeError
from numba.core import config
from tensorflow.core.example.example_pb2 import SequenceExample

from shardmill.core.columns import offsets_of
from shardmill.core.schema import ColumnType
from shardmill.io.formats.byte_window import ByteWindow
from shardmill.io.formats.csv.rows import Syntax, read_rows
from shardmill.io.formats.tfrecord.decoder import ExampleDecoder, infer_schema
from shardmill.io.formats.tfrecord.framing import read_frames
from tests.sources.examples import example, sequence_example
from tests.sources.reading import frame, masked_crc

TYPES = {"i": "int64[?]", "f": "float32[?]", "b": "bytes[?]", "s": "int64[?]"}
rng = random.Random(0)


def sound_record():
    features = {
        "i": [rng.getrandbits(rng.choice([3, 20, 63])) - 4 for _ in range(rng.randrange(4))],
        "f": [rng.random() for _ in range(rng.randrange(1, 4))],
        "b": [rng.randbytes(rng.choice([0, 3, 140])) for _ in range(rng.randrange(1, 3))],
    }
    features = dict(rng.sample(sorted(features.items()), rng.randrange(4)))
    if rng.random() < 0.3:
        return sequence_example(features, s=[rng.randrange(300) for _ in range(rng.randrange(4))])
    return example(**features)


def mutate(data):
    data = bytearray(data)
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(data) + 1)
        match rng.randrange(6):
            case 0:
                data[at : at + 1] = rng.randbytes(1)
            case 1:
                data[at : at + 1] = [rng.choice(b"\0\1\2\x08\x0a\x0b\x0c\x0d\x12\x1a\x7f\x80\xff")]
            case 2:
                del data[at : at + rng.choice([1, 2, 999])]
            case 3:
                data[at:at] = rng.choice([b"\xff" * 9 + b"\1", b"\x80", rng.randbytes(3)])
            case 4:
                data += sound_record()  # Protobuf merges the two.
            case 5 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def values_of(feature):
    kind = feature.WhichOneof("kind")
    return kind and list(getattr(feature, kind).value)


def by_protobuf(payload):
    message = SequenceExample.FromString(payload)
    row = {name: values_of(feature) for name, feature in message.context.feature.items()}
    for name, steps in message.feature_lists.feature_list.items():
        row[name] = [value for step in steps.feature for value in values_of(step)]
    return dict.fromkeys(TYPES) | row


def fuzz_examples():
    decoder = ExampleDecoder({name: ColumnType.parse(t) for name, t in TYPES.items()}, strict=True)
    agreed = refused = 0
    for _ in range(1500):
        originals = [sound_record() for _ in range(20)]
        payloads = list(map(mutate, originals))
        bounds = offsets_of(np.array(list(map(len, payloads))))
        records = np.frombuffer(b"".join(payloads), np.uint8), bounds[:-1], bounds[1:]
        infer_schema(*records)
        columns, faults = decoder.decode(*records)
        found = {name: iter(column.to_arrow().to_pylist()) for name, column in columns.items()}
        for row, payload in enumerate(payloads):
            if row in faults:
                assert payload != originals[row], payload
                refused += 1
                continue
            try:
                expected = by_protobuf(payload)
            except DecodeError:
                raise AssertionError(f"accepted {payload!r}") from None
            # By repr, so that NaN equals NaN.
            assert repr({name: next(found[name]) for name in TYPES}) == repr(expected), payload
            agreed += 1
    return agreed, refused


def fuzz_single_values():
    """One record a batch, so that the path for columns without a gap is taken too."""
    types = {"i": "int64", "a longer name": "float32", "b": "bytes"}
    decoder = ExampleDecoder({name: ColumnType.parse(t) for name, t in types.items()}, strict=True)
    for _ in range(6000):
        values = [rng.getrandbits(rng.choice([3, 20, 63])) - 4], [rng.random()]
        text = rng.randbytes(rng.choice([0, 1, 8, 9, 118, 119, 140]))
        original = example(**dict(zip(types, (*values, [text]), strict=True)))
        payload = mutate(original)
        records = np.frombuffer(payload, np.uint8), np.array([0]), np.array([len(payload)])
        columns, faults = decoder.decode(*records)
        assert not faults or payload != original, payload
        if not faults:
            expected = [(by_protobuf(payload).get(name) or [None])[0] for name in types]
            found = [column.to_arrow()[0].as_py() for column in columns.values()]
            assert repr(found) == repr(expected), payload


def fuzz_framing():
    for _ in range(3000):
        payloads = [rng.randbytes(rng.randrange(40)) for _ in range(6)]
        sound = b"".join(map(frame, payloads))
        content, rejected, found = mutate(sound), [], []
        stream, block_bytes = io.BytesIO(content), rng.choice([1, 13, 999])
        for frames in read_frames(
            stream, "", rejected.append, stop=len(content), block_bytes=block_bytes
        ):
            for offset, start, stop in zip(
                frames.offsets, frames.starts, frames.stops, strict=True
            ):
                payload = frames.data[start:stop].tobytes()
                assert content[offset:].startswith(frame(payload))
                found.append(payload)
        assert found[: len(prefix := sound_prefix(content))] == prefix
        assert bool(rejected) == (b"".join(map(frame, found)) != content)


def sound_prefix(content):
    payloads = []
    while len(content) >= 16 and content[8:12] == masked_crc(content[:8]):
        payload = content[12 : 12 + struct.unpack("<Q", content[:8])[0]]
        if not content.startswith(frame(payload)):
            break
        payloads.append(payload)
        content = content[len(payload) + 16 :]
    return payloads


def csv_rows(content, escapes, block_bytes):
    syntax, found = Syntax(",", '"', escapes), []
    window = ByteWindow(io.BytesIO(content), 0, len(content))
    for rows in read_rows(window, "", syntax, print, block_bytes=block_bytes):
        faults = rows.faults(2)
        sound = np.delete(np.arange(len(rows)), list(faults))
        a, b = (iter(column.to_pylist()) for column in rows.columns(sound, [0, 1], []))
        for row in range(len(rows)):
            fields = None if row in faults else [next(a) or "", next(b) or ""]
            found.append((rows.offsets[row], rows.stops[row], rows.lines[row], fields))
    return found


def fuzz_csv():
    for _ in range(3000):
        content = bytes(rng.choices(b'ab,,""\n\n\r\\ ', k=rng.randrange(30)))
        escapes = rng.random() < 0.3
        rows = csv_rows(content, escapes, 999)
        assert rows == csv_rows(content, escapes, 1), content
        for start, stop, line, fields in rows:
            assert line == len(content[:start].splitlines()) + 1, content
            if fields and not escapes and b" " not in content[start:stop]:
                (expected,) = csv.reader(io.StringIO(content[start:stop].decode(), newline=""))
                assert fields == expected[:2] and not any(expected[2:]), content


if __name__ == "__main__":
    assert config.BOUNDSCHECK
    fuzz_framing()
    fuzz_csv()
    fuzz_single_values()
    print(*fuzz_examples())
