"""RL4LMs' task files."""
