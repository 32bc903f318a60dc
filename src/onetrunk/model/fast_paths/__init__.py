"""Checking at load that each faster way gives the plain one's results."""
