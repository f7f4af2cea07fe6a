"""A run that reuses the fit of a job with joins."""

import pytest

import shardmill
from tests.stages import features_of, prepared


def test_a_forgotten_join_is_not_taken_for_missing_values(tmp_path):
    """JSON has no header, so `shop.size` would pass for a column that these records lack."""
    (tmp_path / "sales.jsonl").write_text('{"row": 0, "name": "a"}\n{"row": 1, "name": "b"}\n')
    (tmp_path / "shops.csv").write_text("name,size\na,10\nb,50\n")
    source, first = {"files": tmp_path / "sales.jsonl"}, tmp_path / "first"
    join = {"shop": {"files": tmp_path / "shops.csv", "by": "name"}}
    spec = {"source": source, "join": join, "features": {"size": "shop.size"}}
    shardmill.run(spec | {"output": {"path": first}}, workers=1)

    def reuse(**keys):
        return features_of(prepared(tmp_path, source=source, fitted=first, **keys))

    with pytest.raises(shardmill.SpecError, match=r"uses shop\.size, so repeat its join shop"):
        reuse()
    with pytest.raises(shardmill.SpecError, match=r"no column 'shop\.size'"):
        reuse(features={"size": "shop.size"})
    assert [row["size"] for row in reuse(join=join)] == [10, 50]
    assert [row["row"] for row in reuse(features={"row": "row"})] == [0, 1]
