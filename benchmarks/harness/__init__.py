"""Isolates measurements, and reports their results."""
