"""The names of a run's folders."""

RUNS = "runs"  # where run folders go by default
SAVED_MODELS = ("model", "best")  # the folders in a run that hold a model
