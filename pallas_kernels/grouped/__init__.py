"""Matmuls in which each group of rows has a weight of its own."""
