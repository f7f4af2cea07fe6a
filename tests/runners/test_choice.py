import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardmill
from shardmill.core.errors import DataError, SpecError
from shardmill.runners.remote import worker_error

pytestmark = pytest.mark.usefixtures("small_pieces")


class Recording(FnApiRunner):
    """A runner that shardmill has never heard of."""

    def run_pipeline(self, pipeline, options):
        Recording.options = options.get_all_options(retain_unknown_options=True)
        return super().run_pipeline(pipeline, options)


def test_two_workers_write_what_one_does(flights, tmp_path):
    flags = ["--temp-location", str(tmp_path), "--job_name=flights"]
    shardmill.run(flights.copy_to(tmp_path), runner="DirectRunner", workers=2, beam_args=flags)
    flights.assert_written(tmp_path)


def test_any_beam_runner_gets_its_flags_untouched(flights, tmp_path):
    flags = ["--own-flag=a-b", "--job_name", "named"]
    shardmill.run(flights.copy_to(tmp_path), runner=f"{__name__}.Recording", beam_args=flags)
    flights.assert_written(tmp_path)
    assert (Recording.options["own_flag"], Recording.options["job_name"]) == ("a-b", "named")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_args": ["--overwrit"]}, "no flag --overwrit; did you mean '--overwrite'"),
        ({"beam_args": ["--temp-locaton=x"]}, "did you mean '--temp_location'"),
        ({"beam_args": ["--detach"]}, "no flag --detach"),
        ({"beam_args": ["other.yaml"]}, "unexpected argument 'other.yaml'"),
        ({"beam_args": ["--direct_num_workers=x"]}, "invalid int value"),
        ({"beam_args": "--job_name=x"}, "a list of flags"),
        ({"workers": 0}, "at least 1"),
        ({"runner": "dsak"}, "no runner 'dsak'; did you mean 'dask'"),
        ({"runner": "no.such.Runner"}, "no runner 'no.such.Runner'"),
        ({"runner": "FnApiRunner", "workers": 2}, "--workers does not apply"),
        ({"runner": "dask", "beam_args": ["--sheduler=x"]}, "did you mean '--scheduler'"),
        ({"runner": "dask", "workers": 2, "beam_args": ["--scheduler=x"]}, "leave it out"),
    ],
)
def test_wrong_options_are_refused_before_the_spec_is_read(options, message):
    with pytest.raises(SpecError, match=message):
        shardmill.run("never-opened.yaml", **options)


def test_a_workers_error_is_recovered_from_its_traceback():
    report = (
        "Error message from worker: Traceback (most recent call last):\n"
        '  File "shardmill/io/bad_records.py", line 9, in fail\n'
        "shardmill.core.errors.DataError: a.csv, record 3: [bad] [while running 'Fit 1']\n"
        "\tat org.apache.beam.Harness"
    )
    error = worker_error(report)
    assert (type(error), str(error)) == (DataError, "a.csv, record 3: [bad]")
    assert worker_error("MemoryError") is None
