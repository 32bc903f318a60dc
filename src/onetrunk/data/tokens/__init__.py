"""Turning rows into token ids, and caching those."""
