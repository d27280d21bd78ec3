version: 1
model: openai-community/gpt2
