# The setting of the quality table in docs/quantization.md. Add --text.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
window: 512
max_tokens: 2048
