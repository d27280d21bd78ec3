version: 1
model: black-forest-labs/FLUX.2-klein-4B
