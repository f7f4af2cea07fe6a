"""Editions: which reading of a spec a fit was made with.

A correction can change what a spec means: a column that was text becomes a time, or an expression
compiles to other nodes. It then applies only from a new edition on. A run that reuses a fit, by
`fitted` or by appending, takes that fit's edition, so its rows stay like those already stored.
"""

FIRST_EDITION = 1  # Of a fit that names none.
EDITION = 2
