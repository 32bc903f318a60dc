"""The folder that a run writes, and the sole right to write it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from onetrunk.config.save import ROW_FILES, write_config
from onetrunk.config.schema import Config
from onetrunk.core.errors import UsageError
from onetrunk.core.files import (
    CHECKPOINTS,
    CONFIG,
    MARKER,
    METRICS_LOG,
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
    write_text,
)
from onetrunk.monitoring.trackers.group import KEPT as TRACKED
from onetrunk.training.run_folder.checkpoints import Checkpoints
from onetrunk.training.run_folder.logs import Log, finite

_LOCK = ".lock"
_RECORDS = {"model": "step.json", "best": "evaluation.json"}
# In the order of removal: with the checkpoints gone first, what a kill leaves cannot be resumed.
_RESULTS = (CHECKPOINTS, *SAVED_MODELS, METRICS_LOG, SAMPLES_LOG, REPORT, *TRACKED)
_DESCRIPTION = (*ROW_FILES.values(), CONFIG, MARKER)


def require_unused(path: Path | None, logs_may_stay: bool = False) -> None:
    if path is not None and is_run(path):
        raise UsageError(
            f"run.dir: {path} already holds a run. Continue it with --resume, replace it with "
            "--overwrite, or choose another folder with --run.dir."
        )
    require_no_strangers(path, logs_may_stay)


def require_no_strangers(path: Path | None, logs_may_stay: bool = False) -> None:
    """No flag replaces what onetrunk did not write."""
    if path is None or is_run(path):
        return
    results = (CHECKPOINTS, *SAVED_MODELS) if logs_may_stay else _RESULTS
    if found := [name for name in (*_DESCRIPTION, *results) if (path / name).exists()]:
        raise UsageError(
            f"run.dir: {path} already holds {found[0]}, and is not a run folder. Choose another "
            "with --run.dir."
        )


def latest_run(method: str) -> Path | None:
    """Of the folders that were named for a config without `run.dir`, if there is anything in it
    to resume. Otherwise it may be another experiment's, and starting over would wipe it."""
    path = Path(RUNS, f"{method}-{_highest_number(method)}")
    return path if is_run(path) and Checkpoints(path / CHECKPOINTS).steps() else None


def _highest_number(method: str) -> int:
    matches = (re.fullmatch(rf"{method}-([0-9]+)", p.name) for p in Path(RUNS).glob(f"{method}-*"))
    return max((int(match[1]) for match in matches if match), default=0)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.best = path / "best"
        self.checkpoints = Checkpoints(path / CHECKPOINTS)
        self.metrics, self.samples = Log(path / METRICS_LOG), Log(path / SAMPLES_LOG)
        # The system lets go of it when the process dies, however it dies.
        self._lock = FileLock(path / _LOCK, blocking=False, thread_local=False)
        self._made: list[Path] = []

    @classmethod
    def claimed(cls, path: Path | None, method: str) -> Self:
        try:
            made = [p for p in (path, *path.parents) if not p.exists()] if path else []
            folder = cls(path or _next_free(method))
            folder._made = made if path else [folder.path, Path(RUNS)]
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

    def __reduce__(self) -> tuple[type[Self], tuple[Path]]:
        """Another process learns where it is, and gets no claim to it."""
        return type(self), (self.path,)

    @property
    def is_claimed(self) -> bool:
        return self._lock.is_locked

    def release(self) -> None:
        """A folder that never became a run is left as it was found."""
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
        """Also clears away what a killed process was writing."""
        for path in (*find_unfinished(self.path), *find_unfinished(self.checkpoints.path)):
            remove(path)
        write_text(self.path / MARKER, f"{json.dumps({'format_version': RUN_FORMAT})}\n")
        write_config(config, self.path)

    def clear(self) -> None:
        """Makes room for a run from its first step."""
        for name in _RESULTS:
            if (self.path / name).exists():
                atomic_remove(self.path / name)

    def discard(self) -> None:
        """Removes a run that never got going, so that the same command can run again."""
        self.clear()
        for name in _DESCRIPTION:
            remove(self.path / name)
        with suppress(OSError):  # unless it is empty
            (self.path / ROW_FILES["train"]).parent.rmdir()

    def would_clear(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to((self.path / n).resolve()) for n in _RESULTS)

    def mark(self, saved: Path, record: Mapping[str, Any]) -> None:
        """Written after the model, so a record says that the model is whole."""
        write_text(saved / _RECORDS[saved.name], f"{json.dumps(finite(record), indent=2)}\n")

    def record_of(self, saved: Path) -> dict[str, Any]:
        if not holds_model(saved):
            return {}
        try:
            return dict(json.loads((saved / _RECORDS[saved.name]).read_text("utf-8")))
        except (OSError, ValueError, TypeError):
            return {}


def _next_free(method: str) -> Path:
    Path(RUNS).mkdir(exist_ok=True)
    for number in count(_highest_number(method) + 1):
        path = Path(RUNS, f"{method}-{number}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
