"""Finding the run that made a model, or that a config came from."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onetrunk.config.load import ConfigLike, anchor_paths, load_config
from onetrunk.config.schema import Config
from onetrunk.config.yaml_loader import read_sections
from onetrunk.core.files import CONFIG, SAVED_MODELS, holds_model, is_run
from onetrunk.core.user_code import is_reference
from onetrunk.model.loading.staging import finish_save


def saved_models(run: Path) -> list[str]:
    for name in SAVED_MODELS:
        finish_save(run / name)
    return [name for name in SAVED_MODELS if holds_model(run / name)]


def run_folder_of(model: str) -> Path | None:
    """Return the run that this folder is, or whose `model/` or `best/` it is."""
    folder = Path(model).absolute()
    for run in (folder, folder.parent) if folder.name in SAVED_MODELS else (folder,):
        if (run / CONFIG).is_file() and (is_run(run) or saved_models(run)):
            return run
    return None


def sections_of(run: Path) -> dict[str, Any]:
    sections = read_sections(run / CONFIG)
    anchor_paths(sections, run.absolute())
    return sections


def trains_reward_model(sections: Mapping[str, Any]) -> bool:
    return _derives_from(sections["method"], "reward", its_key="zero_point")


def trains_q_heads(sections: Mapping[str, Any]) -> bool:
    return _derives_from(sections["method"], "ilql", its_key="expectile")


def _derives_from(method: dict[str, Any], name: str, its_key: str) -> bool:
    """Tell whether the method is `name` or a subclass of it.

    A user's method is told by its keys, so that using its model needs none of its code.
    """
    return method["name"] == name or (is_reference(method["name"]) and its_key in method)


def config_to_train(source: ConfigLike, overrides: Sequence[str] = (), *, in_place: bool) -> Config:
    """Load a config, for which a run folder may stand.

    With `in_place`, the run is resumed or replaced in that folder, even if it has been moved.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source) / CONFIG if is_run(Path(source)) else Path(source)
        if path.name == CONFIG and is_run(path.parent):
            return load_config(path, [*[f"--run.dir={path.parent}"] * in_place, *overrides])
    return load_config(source, overrides)
