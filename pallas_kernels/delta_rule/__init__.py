"""The gated delta rule: a linear attention whose state is a matrix for each head.

Token by token, with a state S of `[dk, dv]`, it is

    S *= exp(log_decay);  error = v - k @ S;  S += outer(k, beta * error);  out = q @ S

Prompts take it in chunks of 64 tokens, as matmuls. Let D[i, j] be the decay from token j to token
i, times beta[j], and 0 for j > i. With the `Gates` of `chunks.py`, a chunk is

    errors = inverse(I + strictly_lower(D * (K @ K.T))) @ (V - from_state * (K @ S))
    out    = from_state * (Q @ S) + (D * (Q @ K.T)) @ errors
    S      = from_state[-1] * S + K.T @ (to_state * errors)

The inverse and D * (Q @ K.T) need no state, so `within.py` makes them for all chunks at once.
`scan.py` then walks each row's chunks in order, forwards or for the gradients backwards.
`gradients.py` has the rest of the backward pass, and `decode.py` the rule for one token.

Inside this package a state is stored transposed, as `[dv, dk]`. Its rows are independent of each
other, so warps share them out and never exchange anything. The tiers have one source, in which
`gpu.products` multiplies by `wgmma` or by `mma`.
"""
