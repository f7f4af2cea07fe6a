"""An analyzer, a format and a runner, each added as docs/architecture.md says."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import shardmill
from shardmill import runners
from shardmill.core.columns import Column
from shardmill.core.schema import ColumnType
from shardmill.io.formats.format import Chunk, Format
from shardmill.io.sources.registry import FORMATS
from shardmill.io.storage import files
from shardmill.runners.local.runner import LocalRunner
from shardmill.transforms.expressions import registry
from shardmill.transforms.expressions.analyzer import Analyzer
from shardmill.transforms.expressions.builder import Expression
from shardmill.transforms.expressions.table import Table
from tests.jobs import read_split


@dataclass(frozen=True)
class Energy(Analyzer):
    def summarise(self, inputs):
        return self.merge(Table([], {"energy": np.square(inputs[0].values, dtype=float)}))

    def merge(self, summaries):
        return Table([], {"energy": summaries.values["energy"].sum(keepdims=True)})


def energy(build, x: Expression):
    table = build.analyzer("energy", x, fit="train")
    return build.op("statistic", table, table, field="energy", unseen="global")


class BytesFormat(Format):
    def schema(self, source, sample_bytes):
        return {"x": ColumnType("uint8")}

    def read(self, piece, request):
        values = np.frombuffer(files.read_bytes(piece.input.path), np.uint8)
        yield Chunk({"x": Column("uint8", values)}, np.arange(len(values)))


class RecordingRunner(LocalRunner):
    runs = []

    def execute(self, staged, progress):
        self.runs.append(staged.run)
        return super().execute(staged, progress)


def test_each_needs_only_its_own_code_and_a_registration(tmp_path, monkeypatch):
    module = SimpleNamespace(BytesFormat=BytesFormat, RecordingRunner=RecordingRunner)
    monkeypatch.setitem(sys.modules, "shardmill.io.added", module)
    monkeypatch.setitem(sys.modules, "shardmill.runners.added", module)
    monkeypatch.setitem(FORMATS, "bytes", ("added", "BytesFormat", ("bin",)))
    monkeypatch.setitem(runners._RUNNERS, "recording", ("added", "RecordingRunner"))
    monkeypatch.setitem(registry.ANALYZERS, "energy", Energy)
    monkeypatch.setitem(registry.FUNCTIONS, "energy", energy)
    (tmp_path / "a.bin").write_bytes(bytes([1, 2]))
    (tmp_path / "b.bin").write_bytes(bytes([2]))
    spec = {
        "source": {"files": f"{tmp_path}/*.bin"},
        "features": {"x": "x / sqrt(energy(x))"},
        "output": {"path": tmp_path / "out"},
    }

    shardmill.run(spec, runner="recording")
    assert len(RecordingRunner.runs) == 1
    assert sorted(read_split(tmp_path / "out", "train").x) == pytest.approx([1 / 3, 2 / 3, 2 / 3])
    statistics = shardmill.load_transform(tmp_path / "out").statistics
    assert statistics["energy(x)"].to_pylist() == [{"energy": 9}]
