version: 1
model: Qwen/Qwen3-8B
