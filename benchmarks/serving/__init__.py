"""Benchmarks of many requests at once, offline and through the server."""
