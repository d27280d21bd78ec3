"""The parts of the portable tier, whose kernels use only instructions that Ampere has."""
