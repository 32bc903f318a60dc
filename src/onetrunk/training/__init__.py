"""Each kind of training, from a config to its steps."""
