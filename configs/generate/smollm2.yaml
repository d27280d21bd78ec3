version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
chat: true
prompt: Explain in a short paragraph why GPUs are fast at multiplying matrices.
temperature: 0.2
top_p: 0.9
