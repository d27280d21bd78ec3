# Fine-tunes all the weights of a checkpoint. Give it --data.path.
version: 1
out_dir: runs/finetune
steps: 200
batch_size: 8
validate_every: 20
validation_batches: 4
save_every: 100
keep: best
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  context: 512
optimizer:
  learning_rate: 5e-5
  warmup_steps: 10
  weight_decay: 0
