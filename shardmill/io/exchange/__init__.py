"""Rows to shuffled shards: pack, sort by a seeded key, encode, write."""
