"""Benchmarks of one language model: loading, starting, prefill and decoding."""
