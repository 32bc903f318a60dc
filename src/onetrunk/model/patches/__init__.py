"""Every change that onetrunk makes to a model or to a library."""
