version: 1
model: openai-community/gpt2
prompt: The history of the printing press begins
max_new_tokens: 128
temperature: 0.8
top_k: 50
