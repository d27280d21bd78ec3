"""GroupNorm, with an activation after it."""
