version: 1
model: zai-org/GLM-4.7-Flash
chat: true
prompt: Explain in a short paragraph why GPUs are fast at multiplying matrices.
template_arguments: '{"enable_thinking": false}'
