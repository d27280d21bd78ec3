# GPT-2 small, at half a million tokens a step for 10 billion tokens. Give it --data.path.
version: 1
out_dir: runs/gpt2_124m
steps: 20000
batch_size: 512
accumulation: 16
model:
  layers: 12
  heads: 12
  width: 768
  context: 1024
data:
  tokenizer: gpt2
optimizer:
  learning_rate: 6e-4
  warmup_steps: 700
  beta2: 0.95
