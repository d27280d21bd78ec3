"""FLUX.2-klein: its text encoder, denoiser, schedule and autoencoder."""
