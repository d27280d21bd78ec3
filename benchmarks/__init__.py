"""Checks and times the kernels and models beside their peers: `python -m benchmarks`."""
