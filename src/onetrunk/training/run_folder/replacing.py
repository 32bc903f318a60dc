"""Replacing a run by another in the same folder, without a moment in which neither exists."""

import logging
import shutil
from pathlib import Path

from onetrunk.config.runs import saved_models
from onetrunk.config.save import ROW_FILES, find_own_rows
from onetrunk.core.files import (
    CHECKPOINTS,
    CONFIG,
    MARKER,
    REPORT,
    SAVED_MODELS,
    atomic_write,
    find_unfinished,
    is_run,
    name_kept_folder,
    remove,
    remove_empty_folders,
    set_aside,
    shorten,
    write_text,
)
from onetrunk.model.loading.staging import remove_model
from onetrunk.monitoring.trackers.group import find_tracker_files
from onetrunk.training.run_folder.folder import REPLACED, RESULTS, RunFolder

logger = logging.getLogger(__name__)


def move_old_run(run: Path) -> None:
    """Move the run that a folder holds into `replaced-run/`, until its successor has saved."""
    if not is_run(run):
        return
    (old := run / REPLACED).mkdir()
    for name in RESULTS:
        if (run / name).exists():
            (run / name).replace(old / name)
    for name in (*find_own_rows(run), CONFIG):  # copies, since the new run may read these rows
        if (run / name).exists():
            with atomic_write(old / name) as scratch:
                shutil.copy2(run / name, scratch)
    write_text(old / MARKER, (run / MARKER).read_text("utf-8"))  # last: the move is complete


def settle_old_run(run: Path) -> None:
    """Delete the replaced run if its successor has saved, and otherwise put it back."""
    if not (is_run(run) and (old := run / REPLACED).is_dir()):
        return
    if not (is_run(old) and (saved_models(run) or RunFolder(run).checkpoints.steps())):
        _put_back(old, run)
        return
    remove_run(kept := old.replace(name_kept_folder(run)))
    remove_empty_folders(kept)
    if kept.exists():
        logger.warning(f"Files of the replaced run that may be yours are in {shorten(kept)}.")


def _put_back(old: Path, run: Path) -> None:
    if is_run(old):
        _remove_contents(run)
        (old / MARKER).unlink()  # from here on, all that is in `run` stays
    results = [name for name in RESULTS if (old / name).exists()]
    set_aside(run, [name for name in results if (run / name).exists()])
    for name in (*results, *ROW_FILES.values(), CONFIG):
        if (old / name).exists():
            (run / name).parent.mkdir(exist_ok=True)
            (old / name).replace(run / name)
    for path in (*find_unfinished(old), *find_unfinished(old / "data")):
        remove(path)
    remove_empty_folders(old)
    if old.exists():
        set_aside(run, [REPLACED])


def remove_run(run: Path) -> None:
    """Remove all that onetrunk wrote into a run folder, and nothing else."""
    _remove_contents(run)
    remove(run / CONFIG)
    remove(run / MARKER)


def _remove_contents(run: Path) -> None:
    folder = RunFolder(run)
    if not (run / CHECKPOINTS).is_symlink():  # what a link leads to may be another run's
        folder.checkpoints.clear()
    for name in SAVED_MODELS:
        if not (run / name).is_symlink():
            remove_model(run / name)
    logs = [log.path.name for log in (folder.metrics, folder.samples) if log.is_ours]
    for name in (*logs, REPORT, *find_tracker_files(run), *find_own_rows(run)):
        remove(run / name)
    remove_empty_folders((run / ROW_FILES["train"]).parent)
