"""Attention on the portable tier."""
