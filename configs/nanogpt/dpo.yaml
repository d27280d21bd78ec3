# Teaches a model to prefer each pair's chosen answer to its rejected one. Give it --data.path.
version: 1
out_dir: runs/dpo
method: dpo
sample_tokens: 200
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
