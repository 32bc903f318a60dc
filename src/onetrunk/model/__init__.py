"""The network. Only this package knows a causal model from an encoder-decoder."""
