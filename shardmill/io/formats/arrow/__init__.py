"""Parquet files, and Arrow's nested data as flat columns."""
