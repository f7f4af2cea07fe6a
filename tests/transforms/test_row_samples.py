"""The samples that tell a fit's own rows from rows that only look like them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from shardmill.core.rows import Rows
from shardmill.core.schema import ColumnType
from shardmill.spec.rows import RowsSpec
from shardmill.transforms.compiler import compile_program
from shardmill.transforms.row_samples import SAMPLED_GROUPS, RowSampler

pytestmark = pytest.mark.quick


def samples_of(frame, batches=1):
    features = {name: name for name in frame} | {"rate": "target_encode(user, y)"}
    schema = dict.fromkeys(frame, ColumnType("float64"))
    program = compile_program(RowsSpec(features=features), schema, read_lines=list)
    rows = Rows.from_arrow(pa.RecordBatch.from_pandas(frame.astype(float), preserve_index=False))
    sampler, samples = RowSampler.of(program, schema), {}
    for part in np.array_split(np.arange(len(rows)), batches):
        sampler.sample(rows.take(part), samples)
    return samples


def exposed(old, new):
    before, after = samples_of(old), samples_of(new)
    return max(before[way].exposed_in(after[way], way) for way in before)


def day(random, kind, rows=2000):
    """A day's rows. Only those of the kind "ids" are all different."""
    user = random.integers(0, rows // 4, rows)
    frame = pd.DataFrame({"user": user, "y": random.integers(0, 2, rows)})
    return {
        "ids": frame.assign(id=random.integers(0, 2**40, rows)),
        "clicks": frame,
        "rare clicks": frame.assign(y=random.random(rows) < 0.03),
        "amounts": frame.assign(y=random.normal(size=rows)),
        "few users": frame.assign(user=user % 7),
        "label of the user": frame.assign(y=user % 2),
        "sparse label of the user": frame.assign(
            user=(many := user * 40 + frame.index % 40), y=many % 2
        ),
        "each user once": frame.assign(user=range(rows)),
        "each user once, with a trend": frame.assign(
            user=range(rows), y=(np.arange(rows) % 2) ^ (random.random(rows) < 0.3)
        ),
        "dated, with a lasting label": frame.assign(
            user=range(rows),
            date=random.random(),
            y=(np.arange(rows) % 2) ^ (random.random(rows) < 0.05),
        ),
    }[kind]


EDITS = {
    "a row fewer": lambda old, new: old[1:],
    "shuffled": lambda old, new: old.sample(frac=1, random_state=0),
    "after new rows": lambda old, new: pd.concat([new, old]),
    "a tenth, among new rows": lambda old, new: pd.concat([new[:900], old[:200], new[900:]]),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", ["ids", "clicks", "amounts"])
def test_old_rows_are_found(kind, edit):
    random = np.random.default_rng(0)
    old, new = day(random, kind), day(random, kind)
    assert exposed(old, EDITS[edit](old, new)) > 150


def test_old_rows_are_found_with_rare_or_corrected_labels_or_another_column():
    random = np.random.default_rng(0)
    rare, old = day(random, "rare clicks"), day(random, "ids")
    assert exposed(rare, rare[1:])
    assert exposed(old, old.assign(y=old.y ^ (old.index % 10 == 0))[1:])
    assert exposed(old, old.assign(id=old.id + 1).sample(frac=1, random_state=0))


@pytest.mark.parametrize(
    "kind",
    [
        *("ids", "clicks", "rare clicks", "amounts", "few users", "label of the user"),
        *("sparse label of the user", "each user once", "each user once, with a trend"),
        "dated, with a lasting label",
    ],
)
def test_rows_that_repeat_by_chance_are_new(kind):
    random = np.random.default_rng(0)
    for rows in [40, 200, 2000] * 8 + [30000]:
        if rows < 200 and kind == "dated, with a lasting label":
            continue  # Of so few labels all may last, and nothing tells that from a copy.
        assert not exposed(day(random, kind, rows), day(random, kind, rows))


def test_rows_that_keep_their_places_are_not_exposed():
    random = np.random.default_rng(0)
    for kind in ("ids", "clicks"):
        old = day(random, kind)
        assert not exposed(old, pd.concat([old, day(random, kind)]))


def test_a_sample_estimates_the_overlap_however_the_rows_are_cut():
    random = np.random.default_rng(0)
    old, new = day(random, "ids", 100_000), day(random, "ids", 100_000)
    whole, cut = samples_of(old)["columns"], samples_of(old, batches=9)["columns"]
    assert len(whole.groups) == SAMPLED_GROUPS and whole.groups.tobytes() == cut.groups.tobytes()
    later = samples_of(pd.concat([new, old[:10_000]]))["columns"]
    assert whole.exposed_in(later, "columns") == pytest.approx(10_000, rel=0.2)
