"""From text to scores."""
