"""What a run's folder says about the model in it."""

from pathlib import Path
from typing import Any

from onetrunk.config.yaml_text import read_sections

_SAVED = ("model", "best")


def run_folder_of(model: str) -> Path | None:
    """The run that this folder is, or is the `model/` or `best/` of."""
    folder = Path(model).absolute()
    for run in (folder, folder.parent) if folder.name in _SAVED else (folder,):
        if (run / "config.yaml").is_file() and any((run / name).is_dir() for name in _SAVED):
            return run
    return None


def run_config_of(model: str) -> dict[str, Any] | None:
    run = run_folder_of(model)
    return None if run is None else read_sections(run / "config.yaml")
