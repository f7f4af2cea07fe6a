"""A spec's inputs as one table: which files they are, their schema, and their rows."""
