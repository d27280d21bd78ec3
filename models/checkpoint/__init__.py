"""Reads and writes language models and their adapters."""
