"""A sweep's folder: the record of its trials, and the sole right to write it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from filelock import FileLock, Timeout

from onetrunk.core.errors import UsageError
from onetrunk.core.files import RUNS, write_text
from onetrunk.training.sweep.goal import Figures
from onetrunk.training.sweep.space import Point, Space, Values

_RECORD, _FORMAT = "sweep.json", 1
_LOCK = ".lock"


@dataclass
class Trial:
    name: str
    point: Point
    values: Values
    status: Literal["begun", "finished", "failed"] = "begun"
    figures: Figures = field(default_factory=dict)  # kept here, so that its folder may be deleted
    error: str = ""


@dataclass
class Record:
    space: dict[str, Any]  # what decides the trials
    probe: Point  # that of the config from which `experiment` was taken
    experiment: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)
    best_checksum: str = ""  # of best.yaml as it was written

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (path := folder / _RECORD).is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format_version") <= _FORMAT:
                return cls(**stored | {"trials": [Trial(**trial) for trial in stored["trials"]]})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(f"{path} is damaged, or not onetrunk's. Name another --dir.") from None
        raise UsageError(f"{folder} was written by a later version of onetrunk. Upgrade.")

    def write(self, folder: Path) -> None:
        write_text(folder / _RECORD, json.dumps({"format_version": _FORMAT, **asdict(self)}))


def describe_space(space: Space) -> dict[str, Any]:
    """List what may not change on a resume. The number of trials and the metric may."""
    parameters = {key: asdict(distribution) for key, distribution in space.parameters.items()}
    fixed = {"search": space.search, "seed": space.seed, "the order of the keys": [*parameters]}
    return json.loads(json.dumps(parameters | fixed))


def choose_folder(given: Path | None, resume: bool) -> Path:
    """Return the folder, by default the next `runs/sweep-N`, or for a resume the latest."""
    if given:
        return given.expanduser()
    found = (re.fullmatch(r"sweep-([0-9]+)", path.name) for path in Path(RUNS).glob("sweep-*"))
    latest = max((int(match[1]) for match in found if match), default=0)
    return Path(RUNS, f"sweep-{latest if resume and latest else latest + 1}")


@contextmanager
def claiming(folder: Path, resume: bool) -> Iterator[Record | None]:
    """Lock the folder, and yield its record. One that never became a sweep is left as it was."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        if not (made or (folder / _RECORD).exists()) and any(folder.glob("[!.]*")):
            raise UsageError(f"--dir: {folder} is not a sweep. Name a new or an empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another sweep is using {folder}. Stop it, or set --dir.") from None
    except OSError as error:
        raise UsageError(f"--dir: cannot write {error.filename}: {error.strerror}.") from None
    try:
        record = Record.read(folder)
        if record and not resume:
            raise UsageError(
                f"{folder} already holds a sweep. Continue it with --resume, or name another --dir."
            )
        yield record
    finally:
        if not (folder / _RECORD).exists():
            (folder / _LOCK).unlink(missing_ok=True)
        lock.release()
        for path in made:
            if not any(path.iterdir()):
                path.rmdir()
