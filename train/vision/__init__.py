"""The task of an image classifier, and its data."""
