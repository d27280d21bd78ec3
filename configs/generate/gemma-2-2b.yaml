# A gated model: accept its licence on the Hugging Face hub, then run `hf auth login`.
version: 1
model: google/gemma-2-2b-it
chat: true
prompt: Explain in a short paragraph why GPUs are fast at multiplying matrices.
temperature: 0.6
top_p: 0.9
