import pytest

import shardmill
from shardmill.core.errors import SpecError


@pytest.mark.parametrize("flag", ["--detach", "--template_location=gs://bucket/job"])
def test_an_append_with_refit_cannot_be_detached(gcs, flag):
    spec = {"source": {"files": f"{gcs.root}/x.npy"}, "output": {"path": f"{gcs.root}/out"}}
    flags = ["--project=p", "--region=r", f"--temp_location={gcs.root}", "--no_auth", flag]
    with pytest.raises(SpecError, match="take turns"):
        shardmill.run(spec | {"refit": "new"}, runner="dataflow", append="day", beam_args=flags)
    assert not gcs.requests
