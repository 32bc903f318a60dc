"""The work of `serve-reward`."""
