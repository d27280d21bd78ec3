"""Benchmarks of the image classifiers, and of making pictures."""
