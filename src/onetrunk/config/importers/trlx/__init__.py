"""trlX's configs."""
