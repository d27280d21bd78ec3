"""The task of a language model, and its data."""
