"""Conversations, of which only the assistant's part is trained."""
