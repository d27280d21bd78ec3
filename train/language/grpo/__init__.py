"""Group relative policy optimization (Shao et al., 2024)."""
