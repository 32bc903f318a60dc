"""Records, errors and tensor mathematics. Importing the package itself loads no torch."""
