"""Statistics. Each file holds an analyzer, and the functions and operations that use it."""
