"""What the kernels are built from: launches, shared memory, registers and inline PTX."""
