"""Finds and reads a checkpoint's files, whatever the model."""
