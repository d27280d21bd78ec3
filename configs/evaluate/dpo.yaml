version: 1
model: runs/dpo/model
method: dpo
dpo:
  reference: HuggingFaceTB/SmolLM2-135M-Instruct
