"""The head of a language model and its loss, together."""
