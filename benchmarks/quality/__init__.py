"""What the methods learn from real data."""
