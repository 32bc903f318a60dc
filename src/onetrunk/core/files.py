"""The file names of a run folder, and atomic writes that survive a kill or a full disk."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from onetrunk.core.errors import TrainingError, UsageError

RUNS = "runs"  # where run folders go by default
MARKER = "run.json"  # tells a run folder from any other
RUN_FORMAT = 1  # the version that the marker states
CONFIG = "config.yaml"
METRICS_LOG, SAMPLES_LOG = "metrics.jsonl", "samples.jsonl"
SAVED_MODELS = ("model", "best")  # the folders in a run that hold a model
CHECKPOINTS = "checkpoints"
REPORT = "report.html"

ADAPTER_CONFIG = "adapter_config.json"
MODEL_CONFIGS = ("config.json", ADAPTER_CONFIG)  # saved last, so a folder with one is whole
BASE_FOLDER = "adapter_base"
BASE_CHECKSUMS = "adapter_base.json"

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
        scratch.write_text(text, encoding="utf-8")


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
            f"Cannot write {path}: {reason}. What was saved before is whole."
        ) from error
