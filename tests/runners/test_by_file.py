import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardmill
from shardmill.core.columns import Column, Texts
from shardmill.etl.beam import by_file
from shardmill.etl.beam.by_file import ByFile
from shardmill.io.storage.scratch import Scratch
from shardmill.transforms.expressions.table import Table


def table_of(rows):
    keys = Texts.from_list([b"key %d" % row for row in range(rows)])
    return Table([Column("bytes", keys)], {"count": np.arange(rows)})


@pytest.mark.parametrize("rows, files", [(10, 0), (10_000, 1)])
def test_only_a_large_value_goes_by_file(tmp_path, monkeypatch, rows, files):
    monkeypatch.setattr(by_file, "_INLINE_BYTES", 10_000)
    coder, table = ByFile(Scratch(str(tmp_path))), table_of(rows)
    assert table.nbytes < coder.estimate_size(table) < table.nbytes + 8 * rows + 1000
    encoded = coder.encode(table)
    assert len(list(tmp_path.iterdir())) == files
    assert (len(encoded) < table.nbytes) == bool(files)
    for found in (coder.decode(encoded), coder.decode(encoded)):
        assert found.keys[0].to_arrow() == table.keys[0].to_arrow()
        assert_array_equal(found.values["count"], np.arange(rows))


def test_a_job_whose_statistics_go_by_file(flights, tmp_path, monkeypatch, small_pieces):
    kinds, dump = set(), by_file.pickle.dump

    def noting(value, *arguments):
        kinds.add(type(value).__name__)
        dump(value, *arguments)

    monkeypatch.setattr(by_file, "_INLINE_BYTES", 0)
    monkeypatch.setattr(by_file.pickle, "dump", noting)
    shardmill.run(flights.copy_to(tmp_path), workers=2)
    flights.assert_written(tmp_path)
    assert kinds >= {"Accumulator", "tuple"}  # Into the combiner, and out of it.
    assert not list(tmp_path.rglob("*.statistics"))
