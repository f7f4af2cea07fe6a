"""Joins: giving each of *our* rows, those of the source, the rows of *their* table that match it.

Their rows are sorted by key, time and place in the input. The matches of one of our rows then lie
side by side, as its *span*. A small table is *loaded* by every worker. A large one is *sorted*
together with our rows by the exchange. Both are matched by the same code.
"""
