version: 1
model: allenai/OLMo-2-1124-7B-Instruct
chat: true
prompt: Explain in a short paragraph why GPUs are fast at multiplying matrices.
temperature: 0.6
top_p: 0.9
