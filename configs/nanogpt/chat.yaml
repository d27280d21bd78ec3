# Fine-tunes a checkpoint on the assistant's part of conversations. Give it --data.path.
version: 1
out_dir: runs/chat
epochs: 3
batch_size: 4
validate_every: 50
save_every: 200
keep: last
sample_tokens: 200
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  context: 1024
data:
  format: chats
  validation: 0.05
optimizer:
  learning_rate: 1e-4
  warmup_steps: 5
  weight_decay: 0
