"""A run's logs, checkpoints and saved models."""
