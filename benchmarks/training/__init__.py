"""Benchmarks of training language models."""
