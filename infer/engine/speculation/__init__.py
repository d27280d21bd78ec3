"""Speculative decoding: a step checks a draft of several tokens, and keeps those that were right.

The model draws a token at each position of the draft, as it would have anyway. A drafted token is
right if it equals the token drawn before it. Random numbers depend on the position alone, so the
output is the same as without a draft, whether greedy or sampled.
"""
