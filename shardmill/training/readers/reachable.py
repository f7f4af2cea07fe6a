"""Which files TensorFlow can read. It opens gs:// paths itself, and knows less of GCS than we."""

import re

from shardmill.core.errors import SpecError
from shardmill.io.storage.files import File, GzipEncodedFile


def check_reachable(file: File) -> None:
    if isinstance(file, GzipEncodedFile):
        cause = "is stored with Content-Encoding: gzip"
    elif re.match("gs://[^/]*@", file.path):
        cause = "is billed to a project (Requester Pays)"
    else:
        return
    raise SpecError(
        f"{file.path} {cause}, which TensorFlow cannot read; "
        "download it with `gcloud storage cp`, and load the copy"
    )
