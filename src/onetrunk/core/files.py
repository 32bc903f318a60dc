"""The file names of a run folder, and atomic writes that survive a kill or a full disk."""

import json
import logging
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import file_digest
from itertools import count
from pathlib import Path
from typing import Any

from xxhash import xxh3_128, xxh3_128_hexdigest

from onetrunk.core.errors import TrainingError, UsageError

logger = logging.getLogger(__name__)

RUNS = "runs"  # where run folders go by default
MARKER = "run.json"  # tells a run folder from any other
RUN_FORMAT = 1  # the version that the marker states
CONFIG = "config.yaml"
METRICS_LOG, SAMPLES_LOG = "metrics.jsonl", "samples.jsonl"
SAVED_MODELS = ("model", "best")  # the folders in a run that hold a model
RECORDS = {"model": "step.json", "best": "evaluation.json"}  # the step of each of those
CHECKPOINTS = "checkpoints"
REPORT = "report.html"

CARD = "README.md"
ADAPTER_CONFIG = "adapter_config.json"
MODEL_CONFIGS = ("config.json", ADAPTER_CONFIG)  # saved last, so a folder with one is whole
BASE_FOLDER = "adapter_base"
BASE_CHECKSUMS = "adapter_base.json"

KEPT = "kept-"  # with a number, a folder for files that may be the user's and were in the way
_SCRATCH = ".unfinished-"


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


def checksum(path: Path) -> str:
    hasher: Any = xxh3_128
    with path.open("rb") as file:
        return file_digest(file, hasher).hexdigest()


def checksum_of_text(text: str) -> str:
    return xxh3_128_hexdigest(text.encode())


def shorten(path: Path) -> Path:
    """Name a path from the present working directory, if it is below that."""
    with suppress(ValueError, OSError):
        return path.relative_to(Path.cwd())
    return path


@contextmanager
def fixing_cache_folder() -> Iterator[None]:
    """Make the variables that place the cache absolute for the block, which may change folder."""
    given = {n: v for n in ("ONETRUNK_CACHE", "XDG_CACHE_HOME") if (v := os.environ.get(n))}
    os.environ.update({n: str(Path(v).expanduser().absolute()) for n, v in given.items()})
    try:
        yield
    finally:
        os.environ.update(given)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root):
        sync(path)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, and rename it to `target` on success."""
    scratch = target.with_name(f"{_SCRATCH}{target.name}")
    with writing(target):
        remove(scratch)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            sync_tree(scratch)
            scratch.replace(target)
            sync(target.parent)
        finally:
            remove(scratch)


def write_text(target: Path, text: str) -> None:
    with atomic_write(target) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def atomic_remove(path: Path) -> None:
    """Removes a folder without ever leaving a part of it under its name."""
    remove(path.replace(path.with_name(f"{_SCRATCH}{path.name}")))


def find_unfinished(folder: Path) -> list[Path]:
    """List the temporary paths of writes and removals that are running or were killed."""
    return list(folder.glob(f"{_SCRATCH}*"))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def remove_empty_folders(root: Path) -> None:
    for folder, _, _ in os.walk(root, topdown=False):
        with suppress(OSError):  # unless it is empty
            Path(folder).rmdir()


def name_kept_folder(folder: Path) -> Path:
    return next(path for n in count(1) if not (path := folder / f"{KEPT}{n}").exists())


def set_aside(folder: Path, names: Sequence[str]) -> None:
    """Move files that are in the way, and that onetrunk may not have written, to a new folder."""
    if not names:
        return
    kept = name_kept_folder(folder)
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).replace(kept / name)
    logger.warning(f"Moved {', '.join(names)} to {shorten(kept)}, so that no change is lost.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers have only a message for it.
        is_the_disks = isinstance(error, OSError) or "(os error " in str(error)
        if isinstance(error, TrainingError) or not is_the_disks:
            raise
        reason = getattr(error, "strerror", None) or error
        raise TrainingError(
            f"Cannot write {shorten(path)}: {reason}. What was saved before is whole."
        ) from error
