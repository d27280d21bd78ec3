# Makes answers with a higher reward likelier. Give it --data.path and --reward.
version: 1
out_dir: runs/grpo
method: grpo
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
