"""Inputs that lie in run folders, where they can be replaced or deleted."""

import logging
from collections.abc import Iterator
from pathlib import Path

from onetrunk.config.schema import Config
from onetrunk.core.errors import UsageError
from onetrunk.core.files import is_run, shorten
from onetrunk.data.config import SetConfig
from onetrunk.data.sources.folders import match_glob
from onetrunk.data.sources.mixtures import is_mixed, list_entries
from onetrunk.model.loading import hub
from onetrunk.model.loading.identity import ModelFiles
from onetrunk.training.run_folder.folder import RunFolder

logger = logging.getLogger(__name__)


def require_inputs_elsewhere(config: Config, folder: RunFolder) -> None:
    for key, place in _places_read(config):
        if folder.would_clear(Path(place)):
            raise UsageError(
                f"{key}: starting anew would replace {place}, which this run reads. Choose "
                "another --run.dir."
            )


def _places_read(config: Config) -> Iterator[tuple[str, str]]:
    for key, source in (("data.train", config.data.train), ("data.eval", config.data.eval)):
        entries = [] if source is None else list_entries(source)
        for path in (entry.name for entry in entries if isinstance(entry, SetConfig)):
            yield from ((key, str(one)) for one in (match_glob(path) if is_mixed(path) else [path]))
    for key, name in config.models().items():
        if isinstance(name, str) and Path(name).is_dir():
            with hub.loading(key, hub.model_folder(name)):
                base = (files := ModelFiles(name)).base()
            yield from ((key, each.name) for each in (files, base) if each)


def require_newest_inputs(config: Config) -> None:
    """Refuse a run folder as a model if its `model/` is behind its checkpoints."""
    for key, name in config.models().items():
        if isinstance(name, str) and is_run(run := Path(name)):
            folder = RunFolder(run)
            step, steps = folder.record_of(folder.model).get("step"), folder.checkpoints.steps()
            if step is not None and steps and steps[-1] > step:
                raise UsageError(
                    f"{key}: {shorten(run)} has reached step {steps[-1]}, but its model is from "
                    f"step {step}. Finish it with --resume, use `onetrunk export` for its newest "
                    f"weights, or name {shorten(folder.model)} for the older ones."
                )


def warn_of_unfinished_inputs(config: Config) -> None:
    for key, name in config.models().items():
        saved = Path(hub.model_folder(name)) if isinstance(name, str) else None
        if saved and saved.name == "model" and is_run(saved.parent):
            record = RunFolder(saved.parent).record_of(saved)
            if record.get("step", 0) < record.get("steps", 0):
                logger.warning(
                    f"{key}: {saved} is from step {record['step']} of {record['steps']}. If that "
                    "run goes on, its model changes, and this one can no longer be resumed."
                )
