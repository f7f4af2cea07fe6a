"""A job: from its spec to its plan, its steps, and the Beam graph that runs them.

A *plan* is a spec checked against its inputs. A *run* is one attempt at it, and its *job* is what
the workers of that run share. The inputs are cut into *pieces*, which are grouped into *tasks*.
A *pass* reads every task once, and a *phase* is a pass that fits statistics.
"""
