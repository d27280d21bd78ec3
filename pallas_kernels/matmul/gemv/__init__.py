"""The matmul of a single row, on every GPU."""
