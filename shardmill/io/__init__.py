"""Everything that touches files. Each package imports only those before it:

storage, formats, exchange, dataset, sources.
"""
