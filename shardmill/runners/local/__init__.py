"""The runner for one machine: Beam's graph in this process, and its tasks in a pool."""
