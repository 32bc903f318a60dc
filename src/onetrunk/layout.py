"""The names in a run folder."""

RUNS = "runs"  # where run folders go by default
MARKER = "run.json"  # tells a run folder from any other
CONFIG = "config.yaml"
SAVED_MODELS = ("model", "best")  # the folders in a run that hold a model
CHECKPOINTS = "checkpoints"
