import pytest

from shardmill.core.errors import SpecError
from shardmill.runners.flags import FlagParser


def test_beams_flags_are_known_in_both_spellings():
    given = ["--num-workers", "3", "--machine-type=a-b", "--no-auth", "--disk_size_gb=9"]
    flags = FlagParser().checked(given)
    assert flags == ["--num_workers", "3", "--machine_type=a-b", "--no_auth", "--disk_size_gb=9"]
    assert FlagParser().parse_args(flags).num_workers == 3


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--regoin=x", "no flag --regoin; did you mean '--region'"),
        ("--apend=x", "did you mean '--append'"),
        ("--num_workers=many", "invalid int value"),
        ("-h", "no flag -h"),
        ("stray", "unexpected argument 'stray'"),
    ],
)
def test_a_wrong_flag_is_refused(flag, message):
    with pytest.raises(SpecError, match=message):
        FlagParser().checked([flag])
