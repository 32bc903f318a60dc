"""The user's own code at the events of a run."""
