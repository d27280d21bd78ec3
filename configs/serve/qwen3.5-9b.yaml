version: 1
model: Qwen/Qwen3.5-9B
