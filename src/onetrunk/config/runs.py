"""What a run's folder says about the model in it."""

import logging
from pathlib import Path
from typing import Any

from onetrunk.config.schema import Config
from onetrunk.config.yaml_text import read_sections

logger = logging.getLogger(__name__)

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


def warn_of_another_template(config: Config) -> None:
    earlier = run_config_of(config.model.name) if isinstance(config.model.name, str) else None
    template = (earlier or {}).get("data", {}).get("template")
    if template is not None and template != config.data.template:
        logger.warning(
            f"data.template is {config.data.template!r}, but the model was trained with "
            f"{template!r}."
        )
