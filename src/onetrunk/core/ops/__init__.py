"""Tensor operations that know nothing of any model."""
