"""The reward server's routes."""
