"""Running a function in several new processes on this machine.

torch's elastic launcher would import the user's script again, listen on every interface, keep its
signal handlers, and kill processes that take long to save after SIGTERM.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch
from torch.distributed import TCPStore

from onetrunk.core.errors import TrainingError, UsageError, is_echo
from onetrunk.core.user_modules import claim_modules
from onetrunk.engine.ranks.join import join
from onetrunk.engine.ranks.watchdog import Failure, failure_key
from onetrunk.engine.ranks.world import world

Result = TypeVar("Result")

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 8  # for the others to end by themselves
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


def launch(count: int, timeout: float, work: Callable[[], Result]) -> Result:
    """Runs the work in new processes and returns the first one's result. It is sent by value."""
    if 0 < (present := torch.cuda.device_count()) < count:
        raise UsageError(
            f"distributed.processes: each process needs a GPU of its own, and this machine has "
            f"{present}, not {count}."
        )
    with tempfile.TemporaryDirectory(prefix="onetrunk-") as folder:
        file = Path(folder, "work")
        _write(file, (timeout, work))
        store = _start_store()
        command = [sys.executable, "-c", _PROGRAM, str(file), *sys.path]
        children: list[subprocess.Popen[bytes]] = []
        try:
            with _forward_signals(children):
                for rank in range(count):
                    environment = _build_environment(rank, count, store.port)
                    children.append(subprocess.Popen(command, env=environment))
                cause = _wait_for_failure(children, store)
        finally:
            for child in children:
                child.kill()
                child.wait()
        if cause is not None:
            raise cause
        return pickle.loads(file.read_bytes())


def serve() -> None:
    """Runs the work in a process that `launch` has started, and posts any failure."""
    threading.Thread(target=_follow_parent, args=[os.getppid()], daemon=True).start()
    file, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    store = TCPStore(_LOOPBACK, int(os.environ["MASTER_PORT"]))
    try:
        with claim_modules().importable():
            timeout, work = pickle.loads(file.read_bytes())
            join(timeout, store)
            result = work()
    except BaseException as error:
        if not is_echo(error):
            failure = Failure.of(rank, error)
            if failure.post(store, failure_key()) == failure and failure.kind == "crash":
                traceback.print_exc()
        sys.exit(1)
    if world.is_first:
        _write(file, result)


def _write(file: Path, value: Any) -> None:
    try:
        with file.open("wb") as opened:
            cloudpickle.dump(value, opened)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"distributed.processes: the config holds an object that cannot be sent to other "
            f"processes ({error}). Name it by its path, or start your script with torchrun."
        ) from error


def _start_store() -> TCPStore:
    """Starts a store on loopback. Left to itself, it would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _build_environment(rank: int, count: int, port: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1))}
    if sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    address = {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": port}
    return defaults | dict(os.environ) | {key: str(v) for key, v in (place | address).items()}


def stop_signals() -> list[int]:
    """List the signals that ask a run to stop. Under nohup, a closed terminal does not."""
    hangups = [number for number in signal.Signals if number.name == "SIGHUP"]
    heard = [number for number in hangups if signal.getsignal(number) != signal.SIG_IGN]
    return [signal.SIGINT, signal.SIGTERM, *heard]


@contextmanager
def _forward_signals(children: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    def pass_on(number: int, _frame: object) -> None:
        for child in children:
            child.send_signal(number)

    listens = threading.current_thread() is threading.main_thread()
    numbers = stop_signals() if listens else ()
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _wait_for_failure(
    children: list[subprocess.Popen[bytes]], store: TCPStore
) -> BaseException | None:
    while not any(codes := [child.poll() for child in children]):
        if None not in codes:
            return None
        time.sleep(0.05)
    code, rank = min((code, rank) for rank, code in enumerate(codes) if code)  # signals first
    if code > 0:  # it may have left before the one whose error it was
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and any(child.poll() is None for child in children):
            time.sleep(0.05)
    if store.check([failure_key()]):
        return Failure.parse(store.get(failure_key())).as_error()
    if -code in stop_signals():  # before the run listened for them
        return SystemExit(128 - code)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
    hint = ", as happens for want of memory" * (code == -signal.SIGKILL)
    return TrainingError(
        f"Process {rank} {how}{hint}. The same command with --resume goes on from the last "
        "checkpoint."
    )


def _follow_parent(parent: int) -> None:
    """Exits with the launcher, since an orphan would train on and keep the run folder locked."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
