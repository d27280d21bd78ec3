# A gated model: accept its licence on the Hugging Face hub, then run `hf auth login`.
version: 1
model: meta-llama/Llama-3.2-1B-Instruct
