"""Event files for TensorBoard."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from onetrunk.monitoring.config import TensorBoardConfig
from onetrunk.monitoring.trackers.group import LoggedStep, Start


class TensorBoardTracker:
    def __init__(self, config: TensorBoardConfig, start: Start) -> None:
        self.identity: dict[str, Any] = {}
        folder = start.folder / "tensorboard"
        if config.dir is not None:
            folder = _claim_folder(config.dir.resolve(), start)
            self.identity = {"dir": str(folder)}
        self._last = min(_last_stored(folder), start.step)
        # Readers go by the files' names, which sort by time only to the second.
        while any(folder.glob(f"events.out.tfevents.{int(time.time()):010}.*")):
            time.sleep(0.05)
        self._writer = EventFileWriter(os.fspath(folder))
        # Readers drop what earlier files hold from this step on.
        self._write(self._last + 1, session_log=SessionLog(status=SessionLog.START))
        settings = yaml.safe_dump(dict(start.settings), sort_keys=False, allow_unicode=True)
        self._write(self._last, summary=text_pb("config", indent(settings, " " * 4)))

    @staticmethod
    def check(config: TensorBoardConfig) -> None:
        if config.dir is not None:  # it may be in the run folder, so it is not made yet
            nearest = next(path for path in (config.dir / "run").resolve().parents if path.exists())
            if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                raise OSError(f"{nearest} is not a directory that can be written")

    def send(self, steps: Sequence[LoggedStep]) -> None:
        for number, figures in steps:
            if number > self._last:
                values = [Summary.Value(tag=name, simple_value=v) for name, v in figures.items()]
                self._write(number, summary=Summary(value=values))
                self._last = number
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))


def _claim_folder(shared: Path, start: Start) -> Path:
    """Make a folder of this run's own, since two runs in one would be drawn as one."""
    if (earlier := Path(start.identity.get("dir", ""))).parent == shared:
        return earlier
    shared.mkdir(parents=True, exist_ok=True)
    for copy in count(1):
        folder = shared / (start.folder.name if copy == 1 else f"{start.folder.name}.{copy}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _last_stored(folder: Path) -> int:
    """Find the last step stored. Each start's file begins where the earlier ones are good to."""
    for file in sorted(folder.glob("events.out.tfevents.*"), reverse=True):
        events = LegacyEventFileLoader(os.fspath(file)).Load()
        if steps := [event.step for event in events if event.HasField("summary")]:
            return steps[-1]
    return 0
