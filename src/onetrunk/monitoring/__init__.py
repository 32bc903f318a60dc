"""What a person sees of a run. Importing the package itself loads no torch."""
