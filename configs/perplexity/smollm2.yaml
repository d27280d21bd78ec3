# A quick check. Add --text, and raise --max_tokens to compare close models.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
window: 512
max_tokens: 2048
