"""`onetrunk export`."""

import logging
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from onetrunk.cli.arguments import Changes, Switch
from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.core.files import BASE_FOLDER, KEPT, RECORDS, holds_adapter, holds_model

if TYPE_CHECKING:
    from onetrunk.engine.checkpoint import Checkpoint
    from onetrunk.training.run_folder.publishing import Repository

logger = logging.getLogger(__name__)


def export(
    run: str,
    destination: Path | None = None,
    /,
    *,
    checkpoint: str | None = None,
    merge: Switch = False,
    push: str | None = None,
    public: Switch = False,
    changes: Changes = (),
) -> None:
    """Write a run's model or any of its checkpoints as a plain model folder, and upload it.

    If the base model has moved, name it with `--model.name`.

    Parameters
    ----------
    run
        A run folder. With `--push`, also a folder that was exported before.
    destination
        A new or empty folder, or one that a killed export has left. With `--push`, it is by
        default named as the repository is.
    checkpoint
        Which of a run's models: `model`, `best`, the checkpoint of a step, or the `last` of those.
        By default, its newest weights.
    merge
        Add an adapter into its base, so that transformers loads the result without peft.
    push
        Upload the export to this repository on the Hugging Face Hub, such as `me/my-model`.
    public
        Make a new repository public. By default it is private.
    """
    if public and push is None:
        raise UsageError("--public is for the repository that --push names.")
    if destination is None and push is None:
        raise UsageError("Name the folder to write: onetrunk export RUN DESTINATION")
    from onetrunk.engine.ranks.environment import require_one_process

    require_one_process("export")
    if push is not None and _is_export(run):
        if destination or checkpoint or merge or changes:
            raise UsageError(
                f"{run} is an export, which is uploaded as it is. To write another, name its run."
            )
        _upload(Path(run), _open_repository(push, public, Path(run)))
        return
    destination = destination or Path(Path(push or "").name)
    folder, stored = _find_weights(run, checkpoint)
    flags = _check_request(stored, destination, merge, changes)
    repository = None
    if push is not None:
        # A checkpoint will have the same base as the run's saved model, unless a flag says not.
        like = stored if isinstance(stored, Path) else folder / "model"
        repository = _open_repository(push, public, None if merge or flags else like)
    _write(folder, stored, destination, merge, flags)
    print(f"Exported {stored if isinstance(stored, Path) else stored.folder} to {destination}")
    if repository:
        _upload(destination, repository)


def _check_request(
    stored: "Path | Checkpoint", destination: Path, merge: bool, changes: Sequence[str]
) -> list[str]:
    """Refuse a destination or a flag that cannot be used, and return the flags."""
    from onetrunk.cli.inference import to_flags
    from onetrunk.model.loading.staging import is_half_saved
    from onetrunk.training.run_folder.rebuild import loading_flags

    is_taken = destination.exists() and (not destination.is_dir() or any(destination.iterdir()))
    if is_taken and not is_half_saved(destination):
        raise UsageError(f"{destination} exists. Name a new or an empty folder.")
    flags = to_flags(changes, ("model.name", "model.revision", "model.load_kwargs"))
    if isinstance(stored, Path):
        if destination.resolve().is_relative_to(stored.resolve()):
            raise UsageError(f"{destination} is inside the model that would be copied to it.")
        if unused := [flag for flag in flags if not (merge and flag in loading_flags(flags))]:
            raise UsageError(
                f"{unused[0].partition('=')[0]} says how to load the base of a checkpoint, and "
                f"{stored} is a model already. Pass --checkpoint last, or a step."
            )
    return flags


def _write(
    run: Path, stored: "Path | Checkpoint", destination: Path, merge: bool, flags: list[str]
) -> None:
    from onetrunk.model.loading.manifest import write_manifest
    from onetrunk.model.loading.saving import name_own_base
    from onetrunk.model.loading.staging import staging
    from onetrunk.training.run_folder.rebuild import loading_flags, rebuild

    with staging(destination) as stage:
        users_files: set[str] = set()
        with TemporaryDirectory(dir=stage, prefix=".") as scratch:
            model = stored if isinstance(stored, Path) else Path(scratch)
            if not isinstance(stored, Path):
                rebuild(run, stored, model, flags)
            if merge and holds_adapter(model):
                _merge(model, stage, loading_flags(flags))
            else:
                if merge:
                    logger.warning("There is no adapter to merge: this model is whole already.")
                users_files = _transfer(model, stage, is_temporary=model is not stored)
                name_own_base(stage, destination)
        _write_card(stage, run, stored)
        write_manifest(stage, without=users_files)


def _is_export(name: str) -> bool:
    from onetrunk.config.runs import run_folder_of
    from onetrunk.model.loading.manifest import read_manifest

    return holds_model(Path(name)) and bool(read_manifest(Path(name))) and not run_folder_of(name)


def _open_repository(name: str, public: bool, model: Path | None) -> "Repository":
    from onetrunk.training.run_folder.publishing import Repository, require_portable

    if model is not None:
        require_portable(model)
    repository = Repository(name, public)
    if repository.is_public and not public:
        logger.warning(f"{repository.name} is a public repository, so anyone will see this model.")
    return repository


def _upload(folder: Path, repository: "Repository") -> None:
    from onetrunk.training.run_folder.publishing import collect_files

    try:
        repository.upload(collect_files(folder))
    except (UsageError, TrainingError) as error:
        again = shlex.join(["onetrunk", "export", str(folder), "--push", repository.name])
        raise type(error)(f"{error}\nThe export is kept. To upload it, run: {again}") from error
    visibility = "public" if repository.is_public else "private"
    print(f"Uploaded {folder} to {repository.url}, which is {visibility}")


def _find_weights(name: str, choice: str | None) -> tuple[Path, "Path | Checkpoint"]:
    """Return the run folder, and the saved model or the checkpoint that is to be exported."""
    from onetrunk.config.runs import run_folder_of
    from onetrunk.training.run_folder.rebuild import stored_weights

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


def _transfer(model: Path, stage: Path, is_temporary: bool) -> set[str]:
    """Copy or move a saved model, and return the files that the user has added or edited."""
    from onetrunk.model.loading.manifest import MANIFEST, find_own_files, list_files, require_whole
    from onetrunk.training.run_folder.publishing import is_model_file

    transfer = shutil.move if is_temporary else shutil.copy2
    ignore = shutil.ignore_patterns(".*", f"{KEPT}*")
    shutil.copytree(model, stage, ignore=ignore, copy_function=transfer, dirs_exist_ok=True)
    if is_temporary:
        return set()
    require_whole(stage)  # the run may have saved meanwhile
    files = set(list_files(stage))
    if (stage / MANIFEST).exists():
        return files - find_own_files(stage)
    others = files - {*RECORDS.values()}
    return {name for name in others if not is_model_file(name.removeprefix(f"{BASE_FOLDER}/"))}


def _write_card(place: Path, run: Path, stored: "Path | Checkpoint") -> None:
    from onetrunk.config.runs import sections_of
    from onetrunk.training.run_folder.card import write_card
    from onetrunk.training.run_folder.folder import RunFolder

    folder = RunFolder(run)
    if isinstance(stored, Path):
        record = folder.record_of(stored)
    else:
        record = {key: stored.state.values[key] for key in ("step", "steps")}
    write_card(place, sections_of(run), record, folder.metrics.records())


def _merge(adapter: Path, target: Path, flags: Sequence[str]) -> None:
    """Add the adapter into its base in fp32, since rounded weights would lose part of it."""
    import torch

    from onetrunk.config.load import load_sections
    from onetrunk.core.ops.precision import Numerics
    from onetrunk.model.loading.generator import GeneratorSource
    from onetrunk.model.network.trunk import CRITIC_FILE, Roles, Trunk
    from onetrunk.training.run_folder.rebuild import Base

    source = GeneratorSource(load_sections(Base, {"model": str(adapter)}, flags).model)
    Trunk(source, Roles(trains=False), Numerics(torch.device("cpu"))).save(target)
    if (adapter / CRITIC_FILE).exists():
        shutil.copytree((adapter / CRITIC_FILE).parent, (target / CRITIC_FILE).parent)
