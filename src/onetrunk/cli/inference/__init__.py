"""The work of `eval`, `generate` and `export`."""
