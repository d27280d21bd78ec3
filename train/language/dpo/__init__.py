"""Direct preference optimization (Rafailov et al., 2023)."""
