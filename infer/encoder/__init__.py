"""Embedding and reranking: `inputs` tokenizes, `packing` fills batches, and `runner` runs them."""
