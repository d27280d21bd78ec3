# Merges the adapter from `train.nanogpt --config chat --lora.rank 16`.
version: 1
model: runs/chat/model
