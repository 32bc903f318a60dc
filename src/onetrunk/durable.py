"""Writing so that a kill, a power cut or a full disk leaves the old state or the new one."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from onetrunk.errors import TrainingError

_SCRATCH = ".unfinished-"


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
def appearing(target: Path) -> Iterator[Path]:
    """A place to make a file or a folder, which becomes `target` once it is whole."""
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
    with appearing(target) as scratch:
        scratch.write_text(text, encoding="utf-8")


def vanish(path: Path) -> None:
    """Removes a folder without ever leaving a part of it under its name."""
    remove(path.replace(path.with_name(f"{_SCRATCH}{path.name}")))


def unfinished(folder: Path) -> list[Path]:
    """What is being written or removed here, or was when a process was killed."""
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
