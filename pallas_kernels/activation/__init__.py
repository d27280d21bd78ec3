"""Activations as ops of their own."""
