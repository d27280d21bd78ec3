# Add --calibration FILE for a better model of the same size.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
quantize: int4
out_dir: runs/smollm2-int4
