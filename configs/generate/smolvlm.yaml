# Give it a picture with --image FILE.
version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
chat: true
prompt: Describe this picture.
