"""The memory that a model takes, found without its weights."""
