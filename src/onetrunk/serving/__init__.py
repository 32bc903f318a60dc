"""`onetrunk serve-reward`: a reward model over HTTP."""
