"""A mixture of experts: choosing them, and their MLPs."""
