"""Loading a model, choosing what trains, and saving it."""
