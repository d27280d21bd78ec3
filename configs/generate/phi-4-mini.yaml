version: 1
model: microsoft/Phi-4-mini-instruct
chat: true
prompt: Explain in a short paragraph why GPUs are fast at multiplying matrices.
temperature: 0.6
top_p: 0.9
