"""The names in a run folder and in a model folder, and how to tell such folders."""

import json
from pathlib import Path

from onetrunk.errors import UsageError

RUNS = "runs"  # where run folders go by default
MARKER = "run.json"  # tells a run folder from any other
RUN_FORMAT = 1  # the version that the marker states
CONFIG = "config.yaml"
METRICS_LOG, SAMPLES_LOG = "metrics.jsonl", "samples.jsonl"
SAVED_MODELS = ("model", "best")  # the folders in a run that hold a model
CHECKPOINTS = "checkpoints"
REPORT = "report.html"

ADAPTER_CONFIG = "adapter_config.json"
MODEL_CONFIGS = ("config.json", ADAPTER_CONFIG)  # saved last, so a folder with one is whole
BASE_FOLDER = "adapter_base"
BASE_CHECKSUMS = "adapter_base.json"


def is_run(folder: Path) -> bool:
    if not (folder / MARKER).is_file():
        return False
    try:
        version = int(json.loads((folder / MARKER).read_bytes())["format_version"])
    except (ValueError, KeyError, TypeError):
        return False  # another program's file
    if version > RUN_FORMAT:
        raise UsageError(f"{folder} was written by a later version of onetrunk. Upgrade.")
    return True


def holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in MODEL_CONFIGS)


def holds_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()
