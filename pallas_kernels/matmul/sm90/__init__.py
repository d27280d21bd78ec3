"""The GEMMs of Hopper."""
