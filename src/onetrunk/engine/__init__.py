"""Where and in what pieces work runs. Only this package knows of other processes."""
