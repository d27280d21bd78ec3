version: 1
model: ibm-granite/granite-3.1-1b-a400m-instruct
chat: true
prompt: Explain in a short paragraph why GPUs are fast at multiplying matrices.
