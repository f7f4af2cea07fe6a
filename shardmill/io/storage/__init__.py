"""Files, on disk and on Google Cloud Storage, behind one interface."""
