"""Trying and comparing models that are already trained."""
