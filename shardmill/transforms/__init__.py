"""Expressions, statistics and splits, over columns."""
