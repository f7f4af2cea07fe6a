"""Input files to Arrow batches. A format is one module here and one line in `registry`."""
