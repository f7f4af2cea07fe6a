import pytest

from shardmill.etl.plan import make_plan
from shardmill.spec.whole import Spec


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({}, "timestamp"),
        ({"features": {"x": "weekday(day)"}}, "timestamp"),
        ({"features": {"x": "weekday(day)", "y": "vocabulary(day)"}}, "timestamp"),
        ({"features": {"x": "day", "y": "hash_bucket(day, 9)"}}, "timestamp"),
        ({"features": {"x": "day < '2024-02-01'"}}, "timestamp"),
        ({"features": {"x": "day in ['2024-01-31']"}}, "timestamp"),
        ({"features": {"x": "vocabulary(day)", "y": "hash_bucket(day, 9)"}}, "bytes"),
        ({"features": {"x": "vocabulary(fill_missing(day, ''))"}}, "bytes"),
        ({"features": {"x": "tokens(day)"}}, "bytes"),
        ({"filter": ["day != 'unknown'"]}, "bytes"),
        ({"features": {"x": "n"}, "split": {"fractions": {"train": 0.5, "val": 0.5}}}, "bytes"),
    ],
)
def test_a_spelled_time_stays_text_in_a_job_that_takes_it_as_text(tmp_path, job, expected):
    (tmp_path / "a.csv").write_text("n,day\n1,31 Jan 2024\n2,1 Feb 2024\n")
    places = {"source": {"files": tmp_path / "a.csv"}, "output": {"path": tmp_path / "out"}}
    plan, _ = make_plan(Spec.model_validate(places | job))
    assert str(plan.source.schema["day"]) == str(plan.program.inputs["day"]) == expected
