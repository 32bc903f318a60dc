"""The folder that a run writes: its logs, its checkpoints, and the sole right to write it."""

import json
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from filelock import FileLock, Timeout

from onetrunk.config.runs import sections_of
from onetrunk.config.save import ROW_FILES, write_config
from onetrunk.config.schema import Config
from onetrunk.config.trust import grant_trust, identify_run
from onetrunk.core.errors import UsageError
from onetrunk.core.files import (
    CHECKPOINTS,
    CONFIG,
    MARKER,
    METRICS_LOG,
    RECORDS,
    REPORT,
    RUN_FORMAT,
    RUNS,
    SAMPLES_LOG,
    SAVED_MODELS,
    atomic_remove,
    find_unfinished,
    holds_model,
    is_run,
    remove,
    remove_empty_folders,
    set_aside,
    shorten,
    sync,
    write_text,
    writing,
)
from onetrunk.engine.checkpoint import Checkpoint, DamagedError, is_checkpoint_file
from onetrunk.model.loading.manifest import add_file, find_damage
from onetrunk.monitoring.trackers.group import KEPT as TRACKED

logger = logging.getLogger(__name__)


_LOCK = ".lock"
REPLACED = "replaced-run"
RESULTS = (CHECKPOINTS, *SAVED_MODELS, METRICS_LOG, SAMPLES_LOG, REPORT, *TRACKED)
_DESCRIPTION = (*ROW_FILES.values(), CONFIG, MARKER)


class Log:
    """A JSON Lines file whose lines each belong to a step."""

    def __init__(self, path: Path, usual_key: str) -> None:
        self.path = path
        self._usual_key = usual_key

    @property
    def is_ours(self) -> bool:
        """Tell this log from one that a loop around a `Trainer` keeps under the same name."""
        records = self.records()
        return not records or any(self._usual_key in record for record in records)

    def append(self, records: Iterable[Mapping[str, Any]]) -> None:
        finite = map(_null_non_finite, records)
        lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in finite)
        with writing(self.path), self.path.open("ab") as file:
            # Half of a surrogate pair comes out as the escape that JSON has for it.
            file.write("".join(lines).encode(errors="backslashreplace"))

    def sync(self) -> None:
        if self.path.exists():
            with writing(self.path):
                sync(self.path)

    def cut_after(self, step: int) -> None:
        """Drop the lines that a resumed run will write again, and one that was left unfinished."""
        if not (self.path.exists() and self.is_ours):
            return
        end = 0
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") or _parse_line(line).get("step", step) > step:
                    break
                end += len(line)
        with writing(self.path):
            os.truncate(self.path, end)

    def records(self) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return [record for line in file if (record := _parse_line(line))]
        return []


def _null_non_finite(record: Mapping[str, Any]) -> dict[str, Any]:
    # JSON has no NaN.
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }


def _parse_line(line: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict):
            return record
    return {}


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shared = path / "shared"

    def folder_of(self, step: int) -> Path:
        return self.path / f"step-{step:06}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-([0-9]+)", path.name) for path in self.path.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def at(self, step: int) -> Checkpoint:
        try:
            return Checkpoint.verified(self.folder_of(step))
        except DamagedError as error:
            raise UsageError(f"{shorten(self.folder_of(step))} is damaged: {error}.") from None

    def newest_whole(self) -> Checkpoint | None:
        """Return the newest undamaged checkpoint, or None if there is no checkpoint at all."""
        steps = self.steps()
        for folder in map(self.folder_of, reversed(steps)):
            try:
                return Checkpoint.verified(folder)
            except DamagedError as error:
                logger.warning(f"Passing over {shorten(folder)}, which is damaged: {error}.")
        if steps:
            raise UsageError(
                f"Every checkpoint in {shorten(self.path)} is damaged. Restore one from a copy, "
                "or start again with --overwrite."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints that a resume passed over. They may still be of use."""
        for folder in (self.folder_of(later) for later in self.steps() if later > step):
            self._mark_damaged(folder)

    def set_aside_damaged_shared(self) -> None:
        """Rename `shared/` if it is damaged, so that the next checkpoint writes it again."""
        if damage := find_damage(self.shared, may_be_edited=False):
            logger.warning(f"{shorten(self.shared)} is damaged, and is written again: {damage}.")
            self._mark_damaged(self.shared)

    def prune(self, keep: int, best: int | None) -> None:
        for step in self.steps()[:-keep]:
            if step != best:
                self._remove(self.folder_of(step))

    def clear(self) -> None:
        for path in sorted(self.path.glob("*")):
            if re.fullmatch(r"(damaged-)?(step-[0-9]+|shared)", path.name):
                self._remove(path)
        for path in find_unfinished(self.path):
            remove(path)
        remove_empty_folders(self.path)

    def _mark_damaged(self, folder: Path) -> None:
        if (aside := folder.with_name(f"damaged-{folder.name}")).exists():
            self._remove(aside)
        folder.replace(aside)

    def _remove(self, folder: Path) -> None:
        """Remove a checkpoint, but not what a user has put into it, such as an export."""
        added = [path for path in folder.glob("[!.]*") if not is_checkpoint_file(path.name)]
        if "step-" in folder.name and not folder.is_symlink():
            set_aside(self.path, [f"{folder.name}/{path.name}" for path in added])
        atomic_remove(folder)


def require_unused(path: Path | None, logs_may_stay: bool = False) -> None:
    if path is not None and is_run(path):
        raise UsageError(
            f"run.dir: {shorten(path)} already holds a run. Continue it with --resume, replace "
            "it with --overwrite, or choose another folder with --run.dir."
        )
    require_no_strangers(path, logs_may_stay)


def require_no_strangers(path: Path | None, logs_may_stay: bool = False) -> None:
    """Refuse a folder with results that onetrunk did not write, which no flag replaces."""
    if path is None or is_run(path):
        return
    results = (CHECKPOINTS, *SAVED_MODELS) if logs_may_stay else RESULTS
    if found := [name for name in (*_DESCRIPTION, *results) if (path / name).exists()]:
        raise UsageError(
            f"run.dir: {shorten(path)} already holds {found[0]}, and is not a run folder. Choose "
            "another with --run.dir."
        )


def latest_run(method: str, start: Path = Path()) -> Path | None:
    """Return the method's last numbered folder, if there is anything in it to resume.

    Otherwise it may be another experiment's, and starting over would wipe it.
    """
    path = Path(RUNS, f"{method}-{_highest_number(start / RUNS, method)}")
    return path if is_run(start / path) and RunFolder(start / path).checkpoints.steps() else None


def _highest_number(runs: Path, method: str) -> int:
    matches = (re.fullmatch(rf"{method}-([0-9]+)", p.name) for p in runs.glob(f"{method}-*"))
    return max((int(match[1]) for match in matches if match), default=0)


class RunFolder:
    def __init__(self, path: Path, was_relative: bool = False) -> None:
        self.path = path
        self._was_relative = was_relative
        self.model = path / "model"
        self.best = path / "best"
        self.checkpoints = Checkpoints(path / CHECKPOINTS)
        self.metrics = Log(path / METRICS_LOG, "tokens_per_second")
        self.samples = Log(path / SAMPLES_LOG, "split")
        # The system lets go of it when the process dies, however it dies.
        self._lock = FileLock(path / _LOCK, blocking=False, thread_local=False)
        self._made: list[Path] = []

    @classmethod
    def claim(cls, path: Path | None, method: str, start: Path) -> Self:
        """Lock a folder. A relative `path` is taken from `start`, the first working directory."""
        try:
            place = start / path if path else _make_next_folder(start / RUNS, method)
            folder = cls(place, was_relative=not (path and path.is_absolute()))
            made = [p for p in (place, *place.parents) if not p.exists()]
            folder._made = made if path else [place, place.parent]
            folder.path.mkdir(parents=True, exist_ok=True)
            folder._lock.acquire()
        except Timeout:
            raise UsageError(
                f"run.dir: another run is using {path}. Stop it, or choose another folder."
            ) from None
        except OSError as error:
            raise UsageError(
                f"run.dir: cannot write {error.filename}: {error.strerror}."
            ) from error
        return folder

    def __reduce__(self) -> tuple[type[Self], tuple[Path, bool]]:
        """Tell another process where the folder is, without giving it a claim."""
        return type(self), (self.path, self._was_relative)

    def as_given(self, path: Path) -> Path:
        """Name a path in this folder for the caller: relative, if `run.dir` was and it can be."""
        return shorten(path) if self._was_relative else path

    @property
    def is_claimed(self) -> bool:
        return self._lock.is_locked

    def release(self) -> None:
        """Unlock the folder. One that never became a run is left as it was found."""
        if not self.is_claimed:
            return
        if not is_run(self.path):
            with suppress(OSError):
                (self.path / _LOCK).unlink()
        self._lock.release()
        for path in self._made:
            with suppress(OSError):  # unless it is empty
                path.rmdir()

    def describe(self, config: Config) -> None:
        """Write the run's marker and config, and clear away what a killed process was writing."""
        for path in (*find_unfinished(self.path), *find_unfinished(self.checkpoints.path)):
            remove(path)
        run_id = identify_run(self.path) if is_run(self.path) else uuid4().hex
        marker = {"format_version": RUN_FORMAT, "id": run_id}
        write_text(self.path / MARKER, f"{json.dumps(marker)}\n")
        write_config(config, self.path)
        try:
            grant_trust(self.path, sections_of(self.path))
        except OSError as error:
            logger.warning(
                f"Cannot record that this run is yours, in {error.filename}: {error.strerror}. "
                "Set XDG_STATE_HOME to a folder that you can write to."
            )

    def record_fast_paths(self, fast_paths: Mapping[str, bool]) -> None:
        """Note in the marker which fast paths are on, for the report."""
        marker = json.loads((self.path / MARKER).read_bytes())
        if marker.get("fast_paths") != fast_paths:
            write_text(self.path / MARKER, f"{json.dumps(marker | {'fast_paths': fast_paths})}\n")

    def would_clear(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to((self.path / n).resolve()) for n in RESULTS)

    def mark(self, saved: Path, record: Mapping[str, Any]) -> None:
        """Write a saved model's record. It comes last, so it says that the model is whole."""
        add_file(saved, RECORDS[saved.name], f"{json.dumps(_null_non_finite(record), indent=2)}\n")

    def record_of(self, saved: Path) -> dict[str, Any]:
        if not holds_model(saved):
            return {}
        try:
            return dict(json.loads((saved / RECORDS[saved.name]).read_text("utf-8")))
        except (OSError, ValueError, TypeError):
            return {}


def _make_next_folder(runs: Path, method: str) -> Path:
    runs.mkdir(exist_ok=True)
    for number in count(_highest_number(runs, method) + 1):
        path = runs / f"{method}-{number}"
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
