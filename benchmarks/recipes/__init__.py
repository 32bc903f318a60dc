"""Whether each bundled recipe learns, at a size that a CPU can train."""
