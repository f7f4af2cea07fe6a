"""Compiled loops: how they are declared, and the byte-level ones that several packages share."""
