"""Chat formats: from messages to tokens, and from tokens to thinking, text and tool calls.

The engine, the server and training all go through `ChatEncoder`, so they agree on every token.
"""
