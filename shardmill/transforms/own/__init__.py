"""Own functions: Python that the user wrote, called from expressions.

A fit holds a function's name and the *digest* of its code, never the code. Its *twin* is the same
function in TensorFlow ops.
"""
