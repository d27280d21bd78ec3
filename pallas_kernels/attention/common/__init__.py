"""The parts of the attention kernels that both tiers use."""
