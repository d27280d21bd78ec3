"""A check of every op on the present GPU."""
