"""Running checks in another process, so that a crash or a hang is a result like any other.

Imports take longer than the checks, so one child does them all. After a failure, a new one goes on.
"""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from threading import Event
from typing import Any

from onetrunk.core.versions import WAIVER

SECONDS = 300  # for each check; DeepSpeed compiles a library in its first

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"
_ORDER, _REPORTS, _OUTPUT = "order.json", "reports.jsonl", "output.txt"
# A check is a job of its own, even where the doctor was started by a launcher.
_LAUNCHERS_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_"),
    *("ACCELERATE_", "SLURM_STEP_", "OMPI_COMM_"),
)


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: str | None = None
    has_started: bool = True  # if not, the fault is in the imports or in joining the processes


def run_checks(
    function: str, names: Sequence[str], processes: int = 1, stop: Event | None = None
) -> Iterator[tuple[str, Outcome]]:
    """Calls `module:function` with each name and a scratch folder. Its values have to be JSON."""
    left, stop = list(names), stop or Event()
    while left and not stop.is_set():
        with tempfile.TemporaryDirectory(prefix="onetrunk-", ignore_cleanup_errors=True) as folder:
            order = {"function": function, "names": left, "processes": processes}
            Path(folder, _ORDER).write_text(json.dumps(order))
            start, *checks = _run_child(Path(folder), 1 + len(left), stop)
        for outcome in checks or [Outcome(error=start.error, has_started=False)] * len(left):
            if not stop.is_set():
                yield left.pop(0), outcome


def _run_child(folder: Path, expected: int, stop: Event) -> list[Outcome]:
    """Runs one child. Returns the outcome of its start, then of each check until one fails."""
    (folder / _REPORTS).touch()
    with (folder / _OUTPUT).open("wb") as output:
        child = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, str(folder), *sys.path],
            env=_build_environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        seen, deadline = 0, time.monotonic() + SECONDS
        while True:
            code, reports = child.poll(), _read_reports(folder)
            if len(reports) >= expected or (reports and reports[-1].error):
                return reports[:expected]
            if code is not None:
                return [*reports, Outcome(error=_describe_exit(code, folder))]
            if len(reports) > seen:
                seen, deadline = len(reports), time.monotonic() + SECONDS
            if stop.wait(0.05) or time.monotonic() > deadline:
                # Killed while it compiles, DeepSpeed would leave a lock that stalls later runs.
                with suppress(subprocess.TimeoutExpired, ValueError):  # Windows has no such signal
                    child.send_signal(signal.SIGINT)
                    child.wait(2)
                return [*reports, Outcome(error=f"no answer in {SECONDS} seconds")]
    finally:
        if sys.platform != "win32":  # also end what it has started
            with suppress(ProcessLookupError, PermissionError):  # macOS: the latter for zombies
                os.killpg(child.pid, signal.SIGKILL)
        child.kill()
        child.wait()


def _build_environment(folder: Path) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHERS_VARIABLES)}
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    interfaces = {f"{name}_SOCKET_IFNAME": loopback for name in ("GLOO", "NCCL") if loopback}
    return {
        **inherited,
        **interfaces,
        WAIVER: "1",  # versions have a section of their own
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "ONETRUNK_CACHE": str(folder),
        "TMPDIR": str(folder),  # a child that is killed does not tidy up
        "OMP_NUM_THREADS": "1",  # tiny tensors are slower on more
    }


def _read_reports(folder: Path) -> list[Outcome]:
    *whole, _unfinished = (folder / _REPORTS).read_text().split("\n")
    return [Outcome(**json.loads(line)) for line in whole]


def _describe_exit(code: int, folder: Path) -> str:
    how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"
    said = (folder / _OUTPUT).read_text(errors="replace").strip().splitlines()
    return f"the process {how}" + (f", after saying: {said[-1]}" if said else "")


def serve() -> None:
    """Runs the checks in the child, and reports each to a file."""
    folder = Path(sys.argv[1])
    order = json.loads((folder / _ORDER).read_text())
    work = partial(_check_all, order["function"], order["names"], folder)
    try:
        if order["processes"] == 1:
            work()
        else:
            from onetrunk.engine.ranks.launch import launch

            launch(order["processes"], SECONDS, work)
    except Exception as error:
        cause: BaseException = error
        # Transformers hides the reason why an import failed behind an error of its own.
        while isinstance(cause, ImportError) and cause.__cause__:
            cause = cause.__cause__
        _report(folder, Outcome(error=f"{type(cause).__name__}: {cause}"))


def _check_all(function: str, names: Sequence[str], folder: Path) -> None:
    # Should the doctor itself be killed, nothing else would end a check that hangs.
    faulthandler.dump_traceback_later(SECONDS * (len(names) + 2), exit=True)
    check = resolve_name(function)
    _report(folder, Outcome())
    for name in names:
        _report(folder, Outcome(check(name, folder)))


def _report(folder: Path, outcome: Outcome) -> None:
    if os.environ.get("RANK", "0") == "0":
        with (folder / _REPORTS).open("a") as reports:
            reports.write(f"{json.dumps(asdict(outcome))}\n")
