"""The config: its schema, and the ways in which it is read and written."""
