"""Jobs whose features come from a `preprocessing_fn`."""

import re
from operator import itemgetter

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import shardmill
from shardmill.dataset.manifest import Manifest
from tests.tft import tables

pytestmark = pytest.mark.slow

TRAIN_MEAN = np.mean(tables.TRAIN) / 4


def expected(number):
    """What functions.every_shape makes of a row, once fitted on train."""
    row = tables.row(number)
    words = [word.encode() for word in row["text"].split()]
    centred = row["x"] - TRAIN_MEAN
    return {
        "id": number,
        "centred": centred,
        "by_spread": pytest.approx(centred / TRAIN_MEAN, rel=1e-6),
        "number": number % 7,
        "flag": int(row["flag"]),
        "seconds": row["at"],
        "image": row["image"],
        "maybe": [] if row["maybe"] is None else [row["maybe"]],
        "tags": [tag.encode() for tag in row["tags"] or []],
        "boxes": row["boxes"],
        "words": words,
        "letters": [[bytes([byte]) for byte in word] for word in words],
        "pairs": [[0, row["maybe"] or 0]],
    }


def by_id(rows):
    return sorted(rows, key=itemgetter("id"))


@pytest.fixture(scope="module")
def shapes(under_tft):
    return under_tft("shapes")


def test_every_shape_is_fitted_on_train_alone_and_parses_by_tfts_feature_spec(shapes):
    assert by_id(shapes["train"]) == list(map(expected, tables.TRAIN))
    assert shapes["manifest"].rows.written == {"train": 5000, "test": 100, "val": 0}


def test_load_gives_lists_under_their_own_names(shapes):
    loaded = shapes["loaded"]
    for name in ("maybe", "tags", "boxes", "words", "image"):
        assert loaded[name] == [expected(number)[name] for number in loaded["id"]]
    assert sorted(loaded["id"]) == list(tables.TEST)
    assert {name for name in loaded if "$" in name} == {
        "letters$ragged_values",
        "letters$row_lengths_1",
        "pairs$sparse_values",
        "pairs$sparse_indices_0",
        "pairs$sparse_indices_1",
    }


def test_the_fit_is_tfts_usual_folder_and_holds_nothing_temporary(shapes):
    usual = ["metadata", "transform_fn", "transformed_metadata"]
    assert shapes["left"] == sorted(
        [*usual, "inputs.json", "outputs.json", "profile.json", "state.json"]
    )


def test_an_appended_partition_uses_the_first_fit(shapes):
    assert by_id(shapes["test"]) == list(map(expected, [*tables.TEST, *tables.LATER]))


def test_fitted_reuses_a_fit_without_its_code(shapes):
    assert by_id(shapes["reused"]) == list(map(expected, tables.LATER))


def test_a_fit_is_not_reused_for_another_function_or_other_types(shapes):
    assert re.match("SpecError.*not fitted by functions:parse", shapes["other function"])
    assert re.match("SpecError.*takes 'id' as int64, but it is float64", shapes["other type"])


def test_a_feature_spec_chooses_the_inputs_and_their_form_in_a_job_that_writes_to_gcs(under_tft):
    assert by_id(under_tft("on_gcs")["rows"]) == [
        {"id": 1, "age": [31], "city": [b"Oslo"]},
        {"id": 2, "age": [], "city": [b"Lima"]},
        {"id": 3, "age": [4], "city": [b"Rome"]},
    ]


def test_tft_is_never_given_a_requester_pays_path(under_tft):
    refusal, written = under_tft("requester_pays")
    assert "Requester Pays" in refusal and "local runner" in refusal
    assert written == {"train": 2}


def test_editing_the_function_makes_it_another_job(under_tft):
    found = under_tft("on_gcs")
    assert found["unchanged"]
    assert "--overwrite" in found["edited"]
    assert found["edited features"] == ("edited",)


def test_swapping_a_module_or_file_beside_the_function_makes_it_another_job(under_tft):
    errors, is_unchanged_once_restored = under_tft("swapped_files")
    assert ["--overwrite" in error for error in errors.values()] == [True] * 3
    assert is_unchanged_once_restored


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("nowhere:f", "SpecError.*preprocessing_fn: there is no module 'nowhere' in /"),
        ("broken:f", r"SpecError.*No module named 'not_installed_anywhere' \(.*broken.py, line 2"),
        ("typo:f", r"SpecError.*SyntaxError.*typo.py, line 1"),
        ("functions:pars", "SpecError.*no function 'pars'; did you mean 'parse'"),
        ("functions:misspell", "SpecError.*no column 'digit'; did you mean 'digits'"),
        ("functions:mix_types", r"SpecError.*TypeError.*float32.*int64.*functions.py, line \d+"),
        ("functions:return_nothing", "SpecError.*must return a dict of tensors, not None"),
        ("functions:return_bool", "SpecError.*positive.*invalid dtype"),
        ("functions:lose_shape", "SpecError.*words.*all dimensions must have known size$"),
        ("functions:every_shape", "SpecError.*no feature 'flags'; did you mean 'flag'"),
        ("functions:drop_rows", "SpecError.*'id' has 49 rows for a batch of 50"),
        ("functions:centre_maybe", r"DataError.*later.parquet, record 3: missing.*'maybe'.*VarLen"),
        ("functions:list_as_dense", "DataError.*record 2: wrong length: 'boxes' has 4 values"),
        ("functions:unknown_column", "SpecError.*takes 'digit', which no input has; did you mean"),
        ("functions:float_as_integer", "SpecError.*takes 'x' as int64, but it is float64"),
        ("functions:wrong_shape", r"SpecError.*'image' as int64\[3\], but it is uint8\[2, 2\]"),
        ("functions:parse", "DataError.*bad.parquet, record 31: .*convert string: 3l$"),
        ("functions:parse_and_analyze", "DataError.*on train rows: .*convert string: 3l$"),
        ("brackets", "SpecError.*output.path: TensorFlow cannot load"),
    ],
)
def test_a_mistake_is_named(under_tft, case, pattern):
    assert re.match(pattern, under_tft("mistakes")[case])


def test_failed_runs_leave_no_file(under_tft):
    assert under_tft("mistakes")["left"] == []


def test_the_example_agrees_with_pandas_and_is_served_without_skew(under_tft):
    example = under_tft("example")
    flights, served = example["flights"], pd.DataFrame(example["served"])
    written = pd.concat(
        pd.DataFrame(rows).assign(split=split) for split, rows in example["rows"].items()
    )
    columns = list(served)
    written, order = written.sort_values(columns), served.sort_values(columns).index
    assert_allclose(written[columns], served.loc[order], rtol=1e-6)

    is_train = pd.Series(written.split.to_numpy() == "train", order).sort_index()
    train = flights[is_train]
    assert 0.7 < is_train.mean() < 0.9
    air_time = (flights.air_time - train.air_time.mean()) / train.air_time.std(ddof=0)
    assert_allclose(served.air_time, air_time, atol=1e-4)
    delays = train.groupby("carrier").dep_delay
    low, high = flights.carrier.map(delays.min()), flights.carrier.map(delays.max())
    share = ((flights.dep_delay - low) / (high - low)).where(low < high, 0.5).fillna(0.5)
    assert_allclose(served.delay, share, atol=1e-6)
    assert example["origins"] == [origin.encode() for origin in train.origin.value_counts().index]


def test_load_transform_points_to_tft_instead_of_serving_raw_inputs(under_tft):
    dataset = under_tft("example")["dataset"]
    with pytest.raises(shardmill.ShardmillError, match="TFTransformOutput") as raised:
        shardmill.load_transform(dataset)
    assert Manifest.read(dataset).fitted in str(raised.value)
