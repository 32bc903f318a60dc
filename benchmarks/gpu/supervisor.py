"""Gets a lane through by a deadline. After a crash or a hang, a new worker goes on."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

import cloudpickle

from benchmarks.gpu import worker
from benchmarks.gpu.records import Check, Lane, Result

_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {worker.__name__} import serve; serve()"
_OUTPUT = "output.txt"
_LAST_CHARACTERS = 8000
_GRACE_SECONDS = 3


def results_of(lane: Lane, deadline: float, stop: Event) -> Iterator[tuple[Check, Result]]:
    """`deadline` is a time of `time.monotonic`, which the processes of a machine share."""
    yield from ((c, Result("skipped", c.obstacle)) for c in lane.checks if c.obstacle)
    waiting = [check for check in lane.checks if not check.obstacle]
    while waiting and not stop.is_set():
        if waiting[0].seconds > (left := deadline - time.monotonic()):
            yield waiting[0], Result.too_late(waiting.pop(0), left)
            continue
        for result in _from_one_worker(Lane(waiting[:], lane.processes), deadline, stop):
            yield waiting.pop(0), result


def _from_one_worker(lane: Lane, deadline: float, stop: Event) -> Iterator[Result]:
    with _started(lane, deadline) as (child, folder):
        done, since = 0, time.monotonic()
        while not stop.wait(0.1):
            code = child.poll()  # first, so that no result of a worker that has ended is missed
            *lines, _unfinished = (folder / worker.RESULTS).read_text().split("\n")
            for line in lines[done:]:
                yield Result(**json.loads(line))
                done, since = done + 1, time.monotonic()
            if done == len(lane.checks) or (done and code == 0):
                return
            if code is not None or time.monotonic() > deadline:
                yield _unanswered(code, time.monotonic() - since, folder)
                return


def _unanswered(code: int | None, seconds: float, folder: Path) -> Result:
    if code is None:
        return Result("out of time", "it was still running when the time was up", seconds)
    said = (folder / _OUTPUT).read_text(errors="replace")[-_LAST_CHARACTERS:]
    return Result("failed", f"{said}\nThe process ended with status {code}.".strip(), seconds)


@contextmanager
def _started(lane: Lane, deadline: float) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    with tempfile.TemporaryDirectory(prefix="onetrunk-", ignore_cleanup_errors=True) as name:
        folder, paths = Path(name), [str(Path(path).absolute()) for path in sys.path]
        (folder / worker.ORDER).write_bytes(cloudpickle.dumps(lane.checks))
        (folder / worker.RESULTS).touch()
        own = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}
        with (folder / _OUTPUT).open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(lane.processes), str(deadline), *paths],
                cwd=folder,
                env={**os.environ, **own, "ONETRUNK_CACHE": name, "TMPDIR": name},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that it can be ended with all that it has started
            )
        try:
            yield child, folder
        finally:
            _end(child)


def _end(child: subprocess.Popen[bytes]) -> None:
    """Gently at first: killed while it compiles, DeepSpeed leaves a lock that stalls later runs."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGINT)
        child.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
