version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
out_dir: runs/smollm2-exported
