"""Image classifiers, their checkpoints, and the preparation of their inputs."""
