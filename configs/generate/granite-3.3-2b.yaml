version: 1
model: ibm-granite/granite-3.3-2b-instruct
chat: true
prompt: Explain in a short paragraph why GPUs are fast at multiplying matrices.
temperature: 0.6
top_p: 0.9
