"""Matching in memory: giving each *left* row the rows of a *right* table that match it.

The right rows are sorted by key, time and place in the input. The matches of a left row then lie
side by side, as its *span*. Nothing here reads a file or knows where the rows come from:

    table = LoadedTable.of(rules, [right_block(rules, filter_right(rules, right_rows))])
    joined = join_in_memory(rules, table, name_record, [left_rows])

`rules` says what a join does, `keys` gives rows their order, `table` holds the sorted right rows,
`matches` finds the spans by `searching`, `totals` adds a span up, and `gathering` turns spans into
columns.
"""
