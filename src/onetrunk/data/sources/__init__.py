"""Reading rows from files, the hub and the user's own code."""
