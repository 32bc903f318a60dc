"""One short file a method: its config, its targets and its loss. No device code."""
