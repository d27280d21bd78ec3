"""The portable tier's building blocks: `cp.async`, `ldmatrix` and `mma`."""
