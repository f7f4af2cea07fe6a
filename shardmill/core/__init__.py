"""What all other packages build on: column types, columns, rows, errors and kernels."""
