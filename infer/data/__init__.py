"""Files of prompts and of conversations, as the commands and the trainer read them."""
