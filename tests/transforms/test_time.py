"""The parts of a time, zones and arithmetic with times, against pandas and `zoneinfo`."""

from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from shardmill.core.errors import SpecError
from shardmill.core.rows import RowError
from shardmill.core.times import zone_table
from shardmill.transforms.expressions.builder import Builder
from shardmill.transforms.expressions.graph import Graph, Node
from shardmill.transforms.expressions.registry import FUNCTIONS
from tests.transforms.fitting import compiled, compute, rows_of

pytestmark = pytest.mark.quick

PARTS = {
    "year": "%Y", "month": "%m", "day": "%d", "day_of_year": "%j", "hour": "%H", "minute": "%M",
}  # fmt: skip
DATA = {"t": np.array(["2024-01-31T10:00", "NaT"], "M8[m]"), "x": [1.5, 1.5], "i": [2, 2]}


def parts_of(data, options=""):
    calls = ", ".join(f"{part}(t{options})" for part in [*PARTS, "weekday"])
    return compute(f"stack({calls})", data)


def expected_parts(seconds, zone):
    times = [datetime.fromtimestamp(second, ZoneInfo(zone)) for second in seconds.tolist()]
    return [
        [*(int(time.strftime(code)) for code in PARTS.values()), time.weekday()] for time in times
    ]


def test_parts_in_utc_equal_python():
    seconds = np.random.default_rng(0).integers(-62135596800, 253402300800, 2000)
    assert parts_of({"t": seconds}, ', unit="s"') == expected_parts(seconds, "UTC")
    midnights = np.arange("1899-12-25", "1905-01-05", dtype="M8[D]").astype("M8[ns]")
    times = np.concatenate([midnights, midnights - 1])
    assert parts_of({"t": times}) == expected_parts(times.astype(np.int64) // 10**9, "UTC")


@pytest.mark.parametrize(
    "zone", ["Europe/Zurich", "Australia/Lord_Howe", "Pacific/Apia", "Asia/Kathmandu", "UTC"]
)
def test_parts_in_a_zone_equal_zoneinfo(zone):
    changes = np.array(zone_table(zone)[0], np.int64)
    anywhere = np.random.default_rng(1).integers(-9 * 10**9, 9 * 10**9, 2000)
    seconds = np.concatenate([anywhere, changes, changes - 1])
    seconds = seconds[seconds < 9 * 10**9]
    expected = expected_parts(seconds, zone)
    assert parts_of({"t": seconds.astype("M8[s]")}, f", tz={zone!r}") == expected
    assert parts_of({"t": seconds * 1000}, f', "ms", tz={zone!r}') == expected


def builder(**options):
    schema = {name: column.type for name, column in rows_of(DATA).columns.items()}
    return Builder(schema, list, **options)


def test_a_reused_fit_keeps_its_zone_when_the_database_changes():
    stored = Node("time_zone", (), {"zone": "Europe/Zurich", "changes": [], "shifts": [60]}, "")
    build = builder(earlier=Graph([stored]))
    FUNCTIONS["hour"](build, build.input("t"), tz="Europe/Zurich")
    zones = [node.options for node in build.graph.nodes if node.op == "time_zone"]
    assert zones == [stored.options]


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5h", "-7d", "2w", "1s 250ms", "3us", "1ns"])
def test_durations_equal_pandas(text):
    expected = pd.Timedelta(text.replace("d", "D").replace("w", "W")).value
    assert compute(f"duration({text!r})", {"x": [0]}) == [expected]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("hour(t - 0)", [10, None]),
        ('hour(i * duration("1ns") + t)', [10, None]),
        ('hour(t + x * duration("2h"))', [13, None]),
        ('hour(t + (x - x) / 0 * duration("1s"))', [None, None]),
        ('(t + 1.0 * duration("1ns")) - t', [1, None]),
        ('hour(t - t % duration("4h"))', [8, None]),
        ('(t - "2024-01-31") / duration("1h")', [10, None]),
        ('("1 Feb 2024" - t) // duration("1h")', [14, None]),
        ('(max(t) - "Jan 31, 2024") / duration("1h")', [10, 10]),
        ("t - min(t)", [0, None]),
        ('year(t) - year("31 Jan 2020")', [4, None]),
        ("hour(max(t))", [10, 10]),
        ('day("2024-02-28" + i * duration("1d"))', [1, 1]),
        ('hour(fill_missing(t, "2020-01-01T03:00"))', [10, 3]),
        ("hour(fill_missing(t, 0))", [10, 0]),
        ("hour(fill_missing(t, median(t)))", [10, 10]),
        ("fill_missing(t, 0) > 0", [1, 0]),
        ('year("2001-01-01" if is_missing(t) else t)', [2024, 2001]),
        ('month(clip(t, "2024-03-01"))', [3, None]),
        ('hour(minimum(t, t - duration("1h")))', [9, None]),
        ("hour(row_mean(stack(t, t)))", [10, None]),
        ("year(pad(stack(t), 2))", [[2024, 1970], [1970, 1970]]),
        ('t > "31 Jan 2024"', [1, None]),
        ('t in ["31 Jan 2024 10:00"]', [1, None]),
        ('hour(cast(t, "int64") // 1000000000)', [10, None]),
        ("vocabulary(t)", [0, None]),
        ('hash_bucket(t, 1000) == hash_bucket("1706695200000000000", 1000)', [1, None]),
    ],
)
def test_what_stands_for_a_time_is_read_as_one(expression, expected):
    assert compute(expression, DATA) == expected


@pytest.mark.parametrize("x", ['t // duration("1h") * duration("1h")', "fill_missing(t, i)"])
def test_nanoseconds_do_not_pass_for_seconds(x):
    with pytest.raises(RowError, match='or "ns"'):
        compute(f"hour({x})", DATA)
    assert compute(f'hour({x}, unit="ns")', DATA)[0] == 10


def test_a_file_of_dates_is_looked_up_by_time(tmp_path):
    for lines in ("1 Jan 2024\n31 Jan 2024 10:00\n", "0\n1706695200000000000\n"):
        (tmp_path / "days.txt").write_text(lines)
        assert compute('lookup(t, file="days.txt")', DATA, folder=tmp_path) == [1, None]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ('hour(t, tz="Europe/Zurik")', "did you mean 'Europe/Zurich'"),
        ('hour(t, tz="../zone.tab")', "no time zone"),
        ('year(cast(i, "bytes"))', "source.time_format"),
        ('duration("90")', 'like "90m"'),
        ('duration("1y")', "in the units"),
        ('duration("200000d")', "at most 292 years"),
        ("duration(90)", "valid string"),
        ('t > "01/02/2024"', "is not a time"),
        ('t > duration("1h")', "is not a time"),
        ('t - "soon"', "is not a time"),
        ("t + 0 > 2024-10-10", '"2024-10-10"'),
    ],
)
def test_mistakes_are_refused_before_any_data_is_read(expression, message):
    with pytest.raises(SpecError, match=message):
        compiled(expression, rows_of(DATA))


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64"])
@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("part", [*PARTS, "weekday"])
def test_a_number_that_is_no_plausible_time_is_an_error_in_every_part(part, unit, dtype):
    monday = pd.Timestamp("2024-01-01T09:30:30")
    data = {"t": np.array([0, monday.as_unit(unit).asm8.astype(np.int64)], dtype)}
    with pytest.raises(RowError, match='set unit="ms", "us" or "ns"') as raised:
        compute(f"{part}(t)", data)
    assert raised.value.rows.tolist() == [1]
    expected = monday.weekday() if part == "weekday" else getattr(monday, part)
    assert compute(f"{part}(t, unit={unit!r})", data)[1] == expected


@pytest.mark.parametrize("unit", ["s", "ms", "us"])
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("t < {}", [1, None]),
        ("{} > max(t)", [1, 1]),
        ('hour(fill_missing(t, {}), unit="ns")', [10, 11]),
        ('hour(maximum({}, t), unit="ns")', [11, None]),
    ],
)
def test_a_number_in_a_coarser_unit_does_not_meet_a_time(unit, expression, expected):
    data = DATA | {"n": np.full(2, np.datetime64("2024-01-31T11:00", unit)).astype(np.int64)}
    with pytest.raises(RowError, match="multiply it by its unit"):
        compute(expression.format("n"), data)
    assert compute(expression.format(f'n * duration("1{unit}")'), data) == expected


def test_constant_seconds_do_not_pass_for_nanoseconds():
    with pytest.raises(SpecError, match=r'write duration\("18000s"\)'):
        compute("hour(t + 5 * 3600)", DATA)
    assert compute('hour(t + duration("18000s"))', DATA) == [15, None]
    with pytest.raises(SpecError, match="multiply it by its unit"):
        compute("fill_missing(t, 1706695200)", DATA)
    filled = 'hour(fill_missing(t, 1706695200 * duration("1s")), unit="ns")'
    assert compute(filled, DATA) == [10, 10]
