"""Trains any task: the loop, the step, checkpoints and reports."""
