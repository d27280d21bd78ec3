# A Llama of 49 million weights, with SmolLM2's tokenizer. Give it --data.path.
version: 1
out_dir: runs/llama_small
steps: 5000
batch_size: 64
model:
  family: llama
  layers: 8
  heads: 8
  kv_heads: 4
  width: 512
  context: 1024
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
optimizer:
  learning_rate: 1e-3
  warmup_steps: 200
  beta2: 0.95
