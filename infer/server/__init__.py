"""The HTTP server behind `python -m infer.serve`. Nothing here is public."""
