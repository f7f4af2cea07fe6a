"""`refit` with edited expressions: no id moves, or the run is refused."""

import pytest

from shardmill.core.errors import SpecError
from shardmill.dataset.fitted import Fitted
from shardmill.serving.served import Served
from shardmill.serving.transform import Transform
from shardmill.transforms.refit import Refit
from tests.transforms.fitting import compiled, fit, rows_of

pytestmark = pytest.mark.quick

FIRST = {"w": list("aaabbc"), "v": list("aaabbc"), "x": [1, 2, 3, 4, 5, 6]}
SECOND = {"w": list("dddccbe"), "v": list("dddccbe"), "x": [9] * 7}
EVERY = {"w": list("abcde"), "v": list("abcde"), "x": [1, 2, 3, 4, 5]}


def refitted(features, earlier, mode="new", **spec):
    rows = rows_of(SECOND)
    program = compiled(features, rows, **spec)
    refit = Refit(program, earlier.program, earlier.tables, mode)
    tables = dict(refit.kept)
    for phase in program.phases(tables):
        analyzers = program.analyzers_at(phase)
        for at, summary in program.summarise(rows, phase, tables).items():
            tables |= refit.merge({at: analyzers[at].arrange(analyzers[at].conclude(summary))})
    return Fitted(program, tables)


def ids(fitted, name="out"):
    return Transform(Served(fitted)).apply(EVERY)[name].tolist()


@pytest.mark.parametrize("mode", ["new", "all"])
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("top_k=2", "top_k=3", [0, 1, -1, 2, -1]),
        ("top_k=2", "top_k=None", [0, 1, 3, 2, 4]),
        ("top_k=9", "top_k=3", [0, 1, 2, -1, -1]),
        ("min_count=1", "min_count=3", [0, 1, 2, 3, -1]),
        ("min_count=3", "min_count=2", [0, -1, 2, 1, -1]),
        ("top_k=2, reserve=1, oov_buckets=1", "top_k=3, reserve=1, oov_buckets=1", [1, 2, 3, 4, 3]),
    ],
)
def test_other_limits_continue_the_vocabulary(mode, before, after, expected):
    earlier = fit(f"vocabulary(w, {before})", FIRST)
    assert ids(refitted(f"vocabulary(w, {after})", earlier, mode)) == expected
    renamed = refitted({"renamed": f"vocabulary(w, {after})"}, earlier, mode)
    assert ids(renamed, "renamed") == expected


def test_a_vocabulary_beside_the_known_one_is_its_own():
    features = {"out": "vocabulary(w)", "common": "vocabulary(w, min_count=2)"}
    fitted = refitted(features, fit("vocabulary(w)", FIRST))
    assert ids(fitted) == [0, 1, 2, 3, 4]
    assert ids(fitted, "common") == [-1, -1, 1, 0, -1]


@pytest.mark.parametrize("mode", ["new", "all"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("vocabulary(w)", "vocabulary(w, top_k=2)"),
        ("vocabulary(w)", "vocabulary(w, reserve=1)"),
        ("vocabulary(w, top_k=1, oov_buckets=2)", "vocabulary(w, top_k=1, oov_buckets=7)"),
        ("vocabulary(w)", "vocabulary(lower(w))"),
        ("vocabulary(w)", "vocabulary(v)"),
        ("vocabulary(w)", "vocabulary(w, over=[w, v])"),
        ("vocabulary(w)", "vocabulary(w, per=x)"),
        ("vocabulary(w)", 'vocabulary(w, fit="all")'),
        ("vocabulary(w)", "vocabulary(w) + 1"),
        ("vocabulary(w)", "hash_bucket(w, 9)"),
        ("one_hot(vocabulary(w), 9)", "one_hot(vocabulary(w, reserve=2), 9)"),
        ("hash_bucket(w, 9)", "hash_bucket(w, 10)"),
        ("bucketize(x, 2)", "bucketize(x, 3)"),
        ('lookup(w, ["a", "b"])', 'lookup(w, ["c", "a", "b"])'),
    ],
)
def test_an_edit_that_moves_ids_is_refused_and_another_name_works(mode, before, after):
    earlier = fit(before, FIRST)
    with pytest.raises(SpecError, match=r"out would no longer give the ids .* another name"):
        refitted(after, earlier, mode)
    both = refitted({"out": before, "other": after}, earlier)
    assert ids(both) == ids(refitted(before, earlier)) != ids(both, "other")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("vocabulary(w)", "fill_missing(vocabulary(w), 0)", [0, 1, 2, 3, 4]),
        ("vocabulary(w)", "vocabulary(lower(w), over=w)", [0, 1, 2, 3, 4]),
        ("vocabulary(w, top_k=2) + 1", "vocabulary(w, top_k=3) + 1", [1, 2, 0, 3, 0]),
        ('lookup(w, ["b", "a"])', 'lookup(w, ["b", "a", "e"])', [1, 0, -1, -1, 2]),
        ("x + 1", "x + 2", [3, 4, 5, 6, 7]),
    ],
)
def test_an_edit_that_moves_no_id_is_taken(before, after, expected):
    assert ids(refitted(after, fit(before, FIRST))) == expected


def test_an_artifact_keeps_its_ids_too():
    earlier = fit("x", FIRST, artifacts={"words": "vocabulary(w, top_k=2)"})
    grown = refitted("x", earlier, artifacts={"words": "vocabulary(w, top_k=3)"})
    assert Transform(Served(grown)).statistics["words"]["token"].to_pylist() == list("abd")
    with pytest.raises(SpecError, match="words would no longer give the ids"):
        refitted("x", earlier, artifacts={"words": "vocabulary(w, reserve=1)"})


def test_refit_is_advised_only_where_it_works():
    earlier = fit("vocabulary(w, top_k=2)", FIRST)
    with pytest.raises(SpecError, match="add `refit: new`"):
        refitted("vocabulary(w, top_k=3)", earlier, None)
    with pytest.raises(SpecError, match="another name"):
        refitted("vocabulary(w, top_k=1)", earlier, None)
