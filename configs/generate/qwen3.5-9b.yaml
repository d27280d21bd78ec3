version: 1
model: Qwen/Qwen3.5-9B
chat: true
prompt: Explain in a short paragraph why GPUs are fast at multiplying matrices.
temperature: 0.6
top_p: 0.95
template_arguments: '{"enable_thinking": false}'
