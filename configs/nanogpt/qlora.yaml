# Trains a LoRA adapter over int4 weights. Give it --data.path.
version: 1
out_dir: runs/qlora
steps: 200
batch_size: 8
validate_every: 20
validation_batches: 4
save_every: 100
keep: best
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  quantize: int4
  context: 512
lora:
  rank: 16
optimizer:
  learning_rate: 5e-4
  warmup_steps: 10
  weight_decay: 0
