"""Vision towers, which turn a chat's pictures into embeddings for a language model."""
