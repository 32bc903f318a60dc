"""A run as it is kept on disk: its folder, logs and checkpoints, and resuming from them."""
