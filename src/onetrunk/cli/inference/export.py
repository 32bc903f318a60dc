"""`onetrunk export`."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from onetrunk.cli.inference.settings import flags_for
from onetrunk.config.load import load_sections
from onetrunk.config.runs import run_folder_of, sections_of
from onetrunk.core.errors import UsageError
from onetrunk.core.files import holds_adapter
from onetrunk.core.ops.precision import Numerics
from onetrunk.engine.checkpoint import Checkpoint
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.saving import name_own_base, staging
from onetrunk.model.network.trunk import CRITIC_FILE, Roles, Trunk
from onetrunk.training.run_folder.card import has_readme, write_card
from onetrunk.training.run_folder.folder import RunFolder
from onetrunk.training.run_folder.rebuild import Base, loading_flags, rebuild, stored_weights

logger = logging.getLogger(__name__)

_BASE_KEYS = ("model.name", "model.revision")


def export(
    name: str, destination: Path, choice: str | None, merge: bool, changes: Sequence[str]
) -> Path:
    """Returns the folder that the weights came from."""
    run, stored = _source(name, choice)
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UsageError(f"{destination} exists. Name a new or an empty folder.")
    flags = flags_for(changes, (*_BASE_KEYS, "model.load_kwargs"))
    loading = loading_flags(flags)
    if isinstance(stored, Path):
        if destination.resolve().is_relative_to(stored.resolve()):
            raise UsageError(f"{destination} is inside the model that would be copied to it.")
        if unused := [flag for flag in flags if not (merge and flag in loading)]:
            raise UsageError(
                f"{unused[0].partition('=')[0]} says how to load the base of a checkpoint, and "
                f"{stored} is a model already. Pass --checkpoint last, or a step."
            )
    with staging(destination) as stage, TemporaryDirectory(dir=stage) as scratch:
        model = Path(scratch) if isinstance(stored, Checkpoint) else stored
        if isinstance(stored, Checkpoint):
            rebuild(run, stored, model, flags)
        if merge and holds_adapter(model):
            _merge(model, stage, loading)
        else:
            if merge:
                logger.warning("There is no adapter to merge: this model is whole already.")
            transfer = shutil.copy2 if model is stored else shutil.move
            hidden = shutil.ignore_patterns(".*")
            shutil.copytree(model, stage, ignore=hidden, copy_function=transfer, dirs_exist_ok=True)
            name_own_base(stage, destination)
        if not has_readme(stage):  # otherwise it is a copy, with whatever the user has added
            _write_card(stage, run, stored)
    return stored.folder if isinstance(stored, Checkpoint) else stored


def _source(name: str, choice: str | None) -> tuple[Path, Path | Checkpoint]:
    path = Path(name)
    is_checkpoint = path.name.startswith("step-") and run_folder_of(str(path.parent.parent))
    run = path.parent.parent if is_checkpoint else run_folder_of(name)
    if run is None:
        raise UsageError(f"{name} is not a run folder.")
    if run.absolute() == path.absolute():
        return run, stored_weights(run, choice)
    if choice is not None:
        raise UsageError(f"--checkpoint chooses in a run folder, and {name} is a part of one.")
    return run, stored_weights(run, path.name)


def _write_card(place: Path, run: Path, stored: Path | Checkpoint) -> None:
    folder = RunFolder(run)
    if isinstance(stored, Checkpoint):
        record = {key: stored.state.values[key] for key in ("step", "steps")}
    else:
        record = folder.record_of(stored)
    write_card(place, sections_of(run), record, folder.metrics.records())


def _merge(adapter: Path, target: Path, flags: Sequence[str]) -> None:
    """In fp32, since rounded weights would lose part of the adapter."""
    settings = load_sections(Base, {"model": {"name": str(adapter)}}, flags).model
    Trunk(GeneratorSource(settings), Roles(trains=False), Numerics(torch.device("cpu"))).save(
        target
    )
    if (adapter / CRITIC_FILE).exists():
        shutil.copytree((adapter / CRITIC_FILE).parent, (target / CRITIC_FILE).parent)
