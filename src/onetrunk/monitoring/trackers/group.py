"""A run's trackers as one. They get a copy of metrics.jsonl, and cannot stop the run."""

import json
import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from onetrunk.core.errors import UsageError
from onetrunk.core.files import write_text
from onetrunk.core.versions import require_extra
from onetrunk.data.config import lists_sources
from onetrunk.monitoring.config import TrackerConfig
from onetrunk.monitoring.redact import without_logins, without_secrets

logger = logging.getLogger(__name__)

PROJECT = "onetrunk"  # of a run that names none


_IDENTITIES = "trackers.json"
KEPT: tuple[str, ...] = (_IDENTITIES, "tensorboard", "wandb", "mlflow")

# A client may spend minutes on a server that is down, and training waits for it.
_MINUTES_BETWEEN_TRIES = 15
_CLASSES = {"tensorboard": "TensorBoardTracker", "wandb": "WandbTracker", "mlflow": "MlflowTracker"}
_IF_IT_CANNOT_START = {
    "wandb": "Check `wandb login` and this entry, or set its mode to offline.",
    "tensorboard": "Check this entry's dir.",
    "mlflow": "Check this entry, or MLFLOW_TRACKING_URI.",
}


class LoggedStep(NamedTuple):
    number: int
    figures: dict[str, float]


@dataclass(frozen=True)
class Start:
    folder: Path  # the run's, absolute
    settings: Mapping[str, Any]
    step: int  # the last one that the run keeps
    identity: Mapping[str, Any]  # what this tracker noted, if the run has had it before


class Tracker(Protocol):
    identity: dict[str, Any]  # what a resumed run needs to find the same tracker run

    @staticmethod
    def check(config: Any) -> None:
        """Raise what can be known before a model loads, and before `--overwrite` removes a run."""

    def send(self, steps: Sequence[LoggedStep]) -> None:
        """Send the steps that the tracker lacks. Steps may be offered again."""

    def close(self, failed: bool) -> None: ...


def require_trackers(configs: Sequence[TrackerConfig]) -> None:
    names = [config.name for config in configs]
    for at, name in enumerate(names):
        if name in names[:at]:
            raise UsageError(f"trackers.{at}: {name} is listed twice. Remove one.")
        require_extra(f"trackers.{at}", name)
    for at, config in enumerate(configs):
        with _import_tracker(at, config) as kind:
            kind.check(config)


class Trackers:
    def __init__(
        self,
        configs: Sequence[TrackerConfig],
        folder: Path,
        settings: Mapping[str, Any],
        history: Sequence[Mapping[str, Any]],
    ) -> None:
        """Start the trackers, and send them `history`, the lines that a resumed run keeps."""
        self._feeds: list[_Feed] = []
        if not configs:
            return
        steps, identities = _parse_steps(history), _read_identities(folder)
        last, shared = steps[-1].number if steps else 0, _without_rows(without_secrets(settings))
        try:
            for at, config in enumerate(configs):
                start = Start(folder.resolve(), shared, last, identities.get(config.name, {}))
                # Noted first, so that what a failed start leaves is known to be onetrunk's.
                _write_identities(folder, identities, config.name, start.identity)
                with _import_tracker(at, config) as kind:
                    tracker = kind(config, start)
                self._feeds.append(_Feed(config.name, tracker))
                _write_identities(folder, identities, config.name, tracker.identity)
            for feed in self._feeds:
                feed.add(steps)
        except BaseException:
            self.close(failed=True)
            raise

    def log(self, metrics: Mapping[str, Any]) -> None:
        for feed in self._feeds:
            feed.add(_parse_steps([metrics]))

    def close(self, failed: bool) -> None:
        while self._feeds:
            self._feeds.pop().close(failed)


class _Feed:
    """Holds steps back while its tracker fails."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self._name, self._tracker = name, tracker
        self._waiting: list[LoggedStep] = []
        self._next_try = -math.inf

    def add(self, steps: Sequence[LoggedStep]) -> None:
        self._waiting += steps
        if time.monotonic() < self._next_try:
            return
        try:
            self._send()
        except Exception as error:
            self._next_try = time.monotonic() + 60 * _MINUTES_BETWEEN_TRIES
            logger.warning(
                f"{self._name} failed: {_reason(error)} Training goes on, and it is tried again "
                f"in {_MINUTES_BETWEEN_TRIES} minutes."
            )

    def close(self, failed: bool) -> None:
        try:
            try:
                self._send()
            finally:
                self._tracker.close(failed)
        except Exception as error:
            logger.warning(
                f"{self._name} failed: {_reason(error)} The same command with --resume sends "
                "the steps that it lacks."
            )

    def _send(self) -> None:
        if self._waiting:
            self._tracker.send(self._waiting)
            self._waiting = []


@contextmanager
def _import_tracker(at: int, config: TrackerConfig) -> Iterator[Any]:
    """Yield the tracker's class, importing its client only now, and explain any failure."""
    try:
        yield getattr(import_module(f"{__package__}.{config.name}"), _CLASSES[config.name])
    except Exception as error:
        raise UsageError(
            f"trackers.{at}: {config.name} cannot start: {_reason(error)}\n"
            f"{_IF_IT_CANNOT_START[config.name]}"
        ) from error


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"{without_logins(first_line).rstrip('.')}."


def find_tracker_files(folder: Path) -> list[str]:
    """List what trackers have stored in a run folder, and not a loop that logs there itself."""
    return [*(name for name in _read_identities(folder) if name in KEPT), _IDENTITIES]


def _write_identities(folder: Path, noted: dict[str, Any], name: str, identity: Any) -> None:
    noted[name] = identity
    write_text(folder / _IDENTITIES, f"{json.dumps(noted, indent=2)}\n")


def _read_identities(folder: Path) -> dict[str, dict[str, Any]]:
    with suppress(FileNotFoundError):
        try:
            noted = json.loads((folder / _IDENTITIES).read_text("utf-8"))
            return {name: dict(identity) for name, identity in noted.items()}
        except (ValueError, TypeError, AttributeError):
            logger.warning(f"{folder / _IDENTITIES} is damaged, so the trackers start new runs.")
    return {}


def _parse_steps(lines: Iterable[Mapping[str, Any]]) -> list[LoggedStep]:
    """Convert lines of metrics.jsonl to steps, leaving gaps where figures are not finite."""
    steps = []
    for line in lines:
        figures = {
            _encodable(name): float(value)
            for name, value in line.items()
            if name != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        if "step" in line:
            steps.append(LoggedStep(int(line["step"]), figures))
    return steps


def _without_rows(value: Any, key: str = "") -> Any:
    """Replace rows of data by their count, since a tracker may be another's server."""
    if isinstance(value, Mapping):
        return {_encodable(str(k)): _without_rows(item, f"{key}.{k}") for k, item in value.items()}
    if (
        isinstance(value, list)
        and key in (".data.train", ".data.eval")
        and not lists_sources(value)
    ):
        return f"{len(value)} rows"
    if isinstance(value, list):
        return [_without_rows(item, f"{key}.*") for item in value]
    return _encodable(value) if isinstance(value, str) else value


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
