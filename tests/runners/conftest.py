from tests.gcs import gcs, gcs_emulator  # noqa: F401
