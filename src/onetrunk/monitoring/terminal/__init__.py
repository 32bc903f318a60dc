"""Progress, plans and comparisons on the terminal."""
