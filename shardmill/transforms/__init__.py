"""Expressions, statistics and splits, over columns. Nothing here imports Beam."""
