version: 1
model: black-forest-labs/FLUX.2-klein-base-4B
