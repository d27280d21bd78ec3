version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
