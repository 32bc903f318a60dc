"""Finding the run that made a model, or that a config came from."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onetrunk.config.paths import anchor_paths
from onetrunk.config.reading import ConfigLike, load_config
from onetrunk.config.schema import Config
from onetrunk.config.yaml_text import read_sections
from onetrunk.layout import CONFIG, MARKER, SAVED_MODELS


def is_run(folder: Path) -> bool:
    return (folder / MARKER).is_file()


def saved_models(run: Path) -> list[str]:
    return [name for name in SAVED_MODELS if (run / name).is_dir()]


def run_folder_of(model: str) -> Path | None:
    """The run that this folder is, or is the `model/` or `best/` of."""
    folder = Path(model).absolute()
    for run in (folder, folder.parent) if folder.name in SAVED_MODELS else (folder,):
        if (run / CONFIG).is_file() and (is_run(run) or saved_models(run)):
            return run
    return None


def sections_of(run: Path) -> dict[str, Any]:
    sections = read_sections(run / CONFIG)
    anchor_paths(sections, run.absolute())
    return sections


def config_to_train(source: ConfigLike, overrides: Sequence[str] = (), *, resume: bool) -> Config:
    """A run folder stands for its config. Resuming that config continues the run where it is."""
    if isinstance(source, str | os.PathLike):
        path = Path(source) / CONFIG if is_run(Path(source)) else Path(source)
        if path.name == CONFIG and is_run(path.parent):
            return load_config(path, [*[f"--run.dir={path.parent}"] * resume, *overrides])
    return load_config(source, overrides)
