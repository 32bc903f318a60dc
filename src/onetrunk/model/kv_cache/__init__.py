"""Keys and values: for decoding, and for prompts that several rows share."""
