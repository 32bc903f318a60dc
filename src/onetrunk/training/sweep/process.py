"""Running a function in a process group that ends with it, and never outlives this process."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import BinaryIO, TypeVar

from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.core.user_modules import claim_modules
from onetrunk.engine.ranks.launch import stop_signals

Result = TypeVar("Result")

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def run_in_process(work: Callable[[], Result], log: BinaryIO | None = None) -> Result:
    """Return the result of `work`, whose output goes to `log` or else to standard error.

    Its `UsageError` is raised here, and any other failure as a `TrainingError`. After a signal to
    stop, this waits for the process to save, and then ends as that signal asks.
    """
    children: list[subprocess.Popen[bytes]] = []
    with TemporaryFile() as answer:
        with _passing_on_stops(children) as stops:
            # The work goes through a pipe, since a config may hold a token.
            child = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *sys.path],
                stdin=subprocess.PIPE,
                stdout=answer,
                stderr=log,
                start_new_session=True,
            )
            children.append(child)
            assert child.stdin is not None
            try:
                if not stops:
                    with suppress(BrokenPipeError):
                        child.stdin.write(pickle.dumps(pickle.dumps(work)))
                        child.stdin.flush()
                    child.wait()
            finally:
                with suppress(ProcessLookupError, PermissionError):  # macOS raises the second
                    os.killpg(child.pid, signal.SIGKILL)  # workers that a reward has left
                with suppress(BrokenPipeError):
                    child.stdin.close()
                status = child.wait()
        answer.seek(0)
        if not (written := answer.read()):
            raise TrainingError(_describe_end(status))
    if isinstance(result := pickle.loads(written), Exception):
        raise result
    return result


def serve() -> None:
    """Do the work in a process that `run_in_process` has started."""
    with os.fdopen(os.dup(0), "rb") as orders, os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        work = pickle.load(orders)
        threading.Thread(target=_follow_parent, args=[os.dup(orders.fileno())], daemon=True).start()
        try:
            with claim_modules().importable():
                result = pickle.loads(work)()
        except (UsageError, TrainingError) as error:
            result = (UsageError if isinstance(error, UsageError) else TrainingError)(str(error))
        except Exception as error:
            traceback.print_exc()
            result = TrainingError(f"{type(error).__name__}: {error}")
        pickle.dump(result, answer)


def _follow_parent(pipe: int) -> None:
    """End the whole group once the pipe closes, which it does however the parent dies."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


@contextmanager
def _passing_on_stops(children: list[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    stops: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        for child in children:
            # SIGINT would print a traceback during imports. A second one does not wait to save.
            child.send_signal(number if stops else signal.SIGTERM)
        stops.append(number)

    before = {number: signal.signal(number, pass_on) for number in stop_signals()}
    try:
        yield stops
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if stops:
        raise SystemExit(128 + stops[0])


def _describe_end(status: int) -> str:
    if status >= 0:
        return f"Its process ended with status {status}."
    hint = ", as happens for want of memory" * (status == -signal.SIGKILL)
    return f"Its process was killed by {signal.Signals(-status).name}{hint}."
