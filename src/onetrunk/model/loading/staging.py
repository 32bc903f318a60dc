"""Replacing the model in a folder, so that a kill loses no model and no file of the user's."""

import filecmp
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from onetrunk.core.errors import UsageError
from onetrunk.core.files import (
    BASE_FOLDER,
    CARD,
    MODEL_CONFIGS,
    find_unfinished,
    holds_model,
    remove,
    remove_empty_folders,
    set_aside,
    shorten,
    sync,
    sync_tree,
    writing,
)
from onetrunk.model.loading.manifest import (
    MANIFEST,
    WEIGHT_FILES,
    find_own_files,
    is_runs_model,
    list_files,
    read_manifest,
    write_manifest,
)

_STAGE = ".saving"
_WHOLE, _LOCK = ".whole", ".moving"  # in the stage, once its model may replace the old one
# Loaders would take these for a part of the new model, even where it has no such file.
_LOADED = (
    *(*MODEL_CONFIGS, *WEIGHT_FILES, "generation_config.json", "chat_template.jinja"),
    *("adapter_model.bin", f"{BASE_FOLDER}/config.json"),
)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `folder` once all are written."""
    stage = folder / _STAGE
    is_new = not folder.exists()
    finish_save(folder)
    if not is_half_saved(folder):
        _refuse_strangers(folder, _LOADED)
    with writing(folder):
        remove(stage)
        stage.mkdir(parents=True)
        try:
            yield stage
            if not (stage / MANIFEST).exists():
                write_manifest(stage)
            sync_tree(stage)
            replaced, in_the_way = _sort_old_files(stage, folder)
        except BaseException:
            remove(stage)
            if is_new:
                remove_empty_folders(folder)
            raise
        set_aside(folder, in_the_way)
        with FileLock(stage / _LOCK):
            (stage / _WHOLE).touch()
            _remove_files(folder, replaced)
            _move_in(stage, folder)
        remove(stage)


def finish_save(folder: Path) -> None:
    """Move in the rest of a whole model, if a kill came after its predecessor was given up."""
    stage = folder / _STAGE
    if not (os.path.exists(stage / _WHOLE) and holds_model(stage)) or holds_model(folder):  # noqa: PTH110 (never raises)
        return
    with writing(folder), suppress(Timeout):  # a save that still runs has the lock
        with FileLock(stage / _LOCK, blocking=False):
            if (stage / MANIFEST).exists():
                _remove_files(folder, find_own_files(folder))
            _move_in(stage, folder)
        remove(stage)


def is_half_saved(folder: Path) -> bool:
    """Tell whether a killed save has left its files here, and no earlier model."""
    stage = folder / _STAGE
    return stage.is_dir() and not (holds_model(folder) and list_files(stage))


def _refuse_strangers(folder: Path, names: Iterable[str]) -> None:
    if is_runs_model(folder):
        return  # a run has nowhere else to save, so it sets them aside
    listed = read_manifest(folder)
    for path in (folder / name for name in names if name not in listed):
        if path.exists():
            raise UsageError(
                f"{shorten(path)} is in the way, and onetrunk has no record of writing it. "
                "Save to another folder."
            )


def _sort_old_files(stage: Path, folder: Path) -> tuple[set[str], list[str]]:
    """Find the files that the new model replaces, and those in its way that must not be lost."""
    written = list_files(stage)
    replaced = find_own_files(folder)
    touched = {*written, *_LOADED, *read_manifest(folder)} - {CARD}  # an edited card stays
    if is_runs_model(folder) and holds_model(folder) and not (folder / MANIFEST).exists():
        touched.add(CARD)  # nothing tells whether it was edited
    others = {name for name in touched | {*written} if (folder / name).exists()} - replaced
    replaced |= {n for n in others & {*written} if filecmp.cmp(stage / n, folder / n, False)}
    _refuse_strangers(folder, in_the_way := sorted(others - replaced))
    return replaced, in_the_way


def _move_in(stage: Path, folder: Path) -> None:
    """Move the files in. The config is removed first and added last, so a mix never loads."""
    for name in (MANIFEST, *sorted(list_files(stage), key=MODEL_CONFIGS.__contains__)):
        if name not in (_WHOLE, _LOCK) and (stage / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).replace(folder / name)
    for changed in {(folder / name).parent for name in (MANIFEST, *read_manifest(folder))}:
        if changed.is_dir():
            sync(changed)


def _remove_files(folder: Path, names: set[str]) -> None:
    for name in sorted(names, key=MODEL_CONFIGS.__contains__, reverse=True):
        remove(folder / name)
    for inner in {(folder / name).parent for name in names} - {folder}:
        remove_empty_folders(inner)


def remove_model(folder: Path) -> None:
    """Remove the files of a saved model that are as onetrunk wrote them."""
    _remove_files(folder, find_own_files(folder))
    for path in (folder / MANIFEST, folder / _STAGE, *find_unfinished(folder)):
        remove(path)
    remove_empty_folders(folder)
