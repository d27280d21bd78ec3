version: 1
model: google/gemma-4-E4B-it
chat: true
prompt: Explain in a short paragraph why GPUs are fast at multiplying matrices.
