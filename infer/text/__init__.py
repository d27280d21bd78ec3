"""From text, chats and files to tokens, and back."""
