import gzip
import io

import numpy as np
import pytest

import shardmill
from shardmill.io.storage import gcs as cloud
from tests.gcs import gcs, gcs_emulator  # noqa: F401


def test_objects_that_tensorflow_cannot_read_are_refused_by_name(gcs):  # noqa: F811
    np.save(content := io.BytesIO(), np.arange(5))
    gcs.put("plain.npy", content.getvalue())
    (encoded := cloud.blob(f"{gcs.root}/encoded.npy")).content_encoding = "gzip"
    encoded.upload_from_string(gzip.compress(content.getvalue()))
    with pytest.raises(shardmill.SpecError, match="Content-Encoding"):
        shardmill.load_npy(f"{gcs.root}/encoded.npy")
    with pytest.raises(shardmill.SpecError, match="Requester Pays"):
        shardmill.load_npy(f"gs://mine@{gcs.bucket}/plain.npy")
