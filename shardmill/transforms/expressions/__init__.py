"""The expression graph, and what its nodes compute on.

A *node* is an input column, an *operation* on columns, or an *analyzer*, whose result is a *table*
of statistics. A *backend* is the array library that operations run on.
"""
