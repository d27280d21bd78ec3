"""Parts of diffusion transformers."""
