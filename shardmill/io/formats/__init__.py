"""File formats. Each has a `Format` that reads it, beside the codec that it needs."""
