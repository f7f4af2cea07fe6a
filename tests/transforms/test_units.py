"""Numbers beside times, which must not pass for nanoseconds, against pandas."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.core.errors import SpecError
from tests.jobs import read_split, run_job
from tests.transforms.fitting import compute

START, END, DELAY = pd.Timestamp("2024-01-31T10:00"), pd.Timestamp("2024-01-31T12:30"), 90
LATE = pd.Timedelta(minutes=DELAY)
DATA = {"start": [START], "end": [END], "delay": [DELAY]}


@pytest.mark.parametrize(
    ("expression", "number", "expected"),
    [
        ("start + {}", "delay", (START + LATE).value),
        ("{} + start", "delay * 1.0", (START + LATE).value),
        ("start - {}", "90", (START - LATE).value),
        ("start + {}", "minute(end)", (START + pd.Timedelta(minutes=END.minute)).value),
        ("start + {}", '(end - start) / duration("1m")', END.value),
        ('start + (duration("1h") + {})', "delay", (START + pd.Timedelta("1h") + LATE).value),
        ("hour(max(start) + {})", "delay", (START + LATE).hour),
        ("mean(start) + {} < end", "200", 0),
        ("end - start - {}", "delay", (END - START - LATE).value),
        ("end - start > {}", "200", 0),
        ("abs(start - end) < {}", "2 * delay", 1),
        ("minimum(end - start, {})", "delay", LATE.value),
        ('{} > duration("1h")', "delay", 1),
        ('{} + duration("1h")', "delay", (LATE + pd.Timedelta("1h")).value),
        ('end - start + duration("1h") > {}', "200", 1),
        ("(end - start) / {}", "60", (END - START) / pd.Timedelta("1h")),
    ],
)
def test_a_number_needs_its_unit(expression, number, expected):
    with pytest.raises(SpecError, match=r"has no unit; .*duration\("):
        compute(expression.format(f"({number})"), DATA)
    assert compute(expression.format(f'(({number}) * duration("1m"))'), DATA) == [expected]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("start + delay * 60 * 10**9", (START + LATE).value),
        ("start + (end - start) / 2", (START + (END - START) / 2).value),
        ("start + median(end - start)", END.value),
        ("start + fill_missing(end - start, 0)", END.value),
        ("end - start > 0", 1),
        ("end - start > 2 * mean(end - start)", 0),
        ("(end - start) / 1e6 > 500", 1),
        ("(end - start) / 1e9 / 60 > delay", 1),
    ],
)
def test_what_counts_nanoseconds_needs_no_unit(expression, expected):
    assert compute(expression, DATA) == [expected]


def test_a_files_duration_has_its_unit(tmp_path):
    table = pa.table({"start": [START], "late": pa.array([DELAY * 60], pa.duration("s"))})
    pq.write_table(table, tmp_path / "raw.parquet")
    run_job(tmp_path / "out", {"files": tmp_path / "raw.parquet"}, features={"at": "start + late"})
    assert read_split(tmp_path / "out", "train")["at"].tolist() == [(START + LATE).value]


@pytest.mark.parametrize(
    ("steps", "gap"),
    [
        ([], "late"),
        ([{"columns": {"gap": "end - start"}}, {"filter": "delay > 0"}], "gap"),
        ([{"group": {"by": "delay", "columns": {"gap": "row_max(end) - row_min(start)"}}}], "gap"),
        ([{"group": {"by": "delay", "columns": {"late": "late"}}}, {"explode": "late"}], "late"),
        ([{"join": {"other": {"files": "other.parquet", "by": "delay"}}}], "other.late"),
    ],
)
def test_a_duration_keeps_its_unit_through_steps(tmp_path, monkeypatch, steps, gap):
    monkeypatch.chdir(tmp_path)
    table = pa.table(DATA | {"late": pa.array([END - START], pa.duration("s"))})
    pq.write_table(table, "raw.parquet")
    pq.write_table(table.select(["delay", "late"]), "other.parquet")

    def source(bound):
        return {
            "files": "raw.parquet",
            "steps": [*steps, {"columns": {"long": f"{gap} > {bound}"}}],
        }

    for features, bound in [({"x": "long"}, "10800"), ({"x": f"{gap} > 10800"}, "0")]:
        with pytest.raises(SpecError, match=r'10800 has no unit; write duration\("10800s"\)'):
            run_job(tmp_path / "out", source(bound), features=features)
    run_job(tmp_path / "out", source('duration("10800s")'), features={"x": "long"})
    assert read_split(tmp_path / "out", "train")["x"].tolist() == [pd.Timedelta("3h") < END - START]
