"""Pure mathematics on tensors and lengths."""
