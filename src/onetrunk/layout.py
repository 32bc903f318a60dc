"""The names in a run folder and in a model folder."""

from pathlib import Path

RUNS = "runs"  # where run folders go by default
MARKER = "run.json"  # tells a run folder from any other
CONFIG = "config.yaml"
SAVED_MODELS = ("model", "best")  # the folders in a run that hold a model
CHECKPOINTS = "checkpoints"
REPORT = "report.html"

ADAPTER_CONFIG = "adapter_config.json"
MODEL_CONFIGS = ("config.json", ADAPTER_CONFIG)  # saved last, so a folder with one is whole
BASE_FOLDER = "adapter_base"
BASE_CHECKSUMS = "adapter_base.json"


def holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in MODEL_CONFIGS)


def holds_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()
