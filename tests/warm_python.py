"""A Python executable that starts in milliseconds, with torch and onetrunk already imported.

It is a small script that has a server fork, and hands the fork its arguments, variables, folder and
standard streams. It passes signals on and ends as the fork does, so a launcher cannot tell. Forks
share their imports and their hash seed: a test of those needs the real interpreter.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

_IMPORTS = (
    *("onetrunk.training.loop", "onetrunk.training.trainer", "onetrunk.cli.app", "pytest"),
    *("deepspeed", "peft", "datasets", "torch.distributed.fsdp", "torch.distributed.run"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "t5")),
)
_SCRIPT = "#!{} -S\nimport runpy\nrunpy.run_path({!r})['run_in_fork']({!r})\n"


@contextmanager
def as_executable():
    """Makes it `sys.executable`, as it also is in its forks. Yields the server's id."""
    script, server = _start_server()
    real, sys.executable = sys.executable, script
    try:
        yield server
    finally:
        sys.executable = real


@cache
def _start_server():
    folder = tempfile.TemporaryDirectory(prefix="warm-")
    script, address = Path(folder.name, "python"), f"{folder.name}/socket"
    script.write_text(_SCRIPT.format(sys.executable, __file__, address))
    script.chmod(0o700)
    variables = {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    server = subprocess.Popen(
        [sys.executable, "-u", __file__, address, script],
        env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        cwd=folder.name,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)  # the end of its input ends it, and every fork
    assert b"ready\n" in server.stdout, "the server did not start"
    return str(script), server.pid


def run_in_fork(address):
    """Does the script's part."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    request = json.dumps([sys.argv[1:], dict(os.environ), str(Path.cwd())])
    connection.sendall(f"{request}\n".encode())
    replies = connection.makefile()
    pid = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    if (status := int(replies.readline() or -signal.SIGKILL)) < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _serve(address):
    """Returns in a new fork for each connection."""
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print("ready")
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if os.fork() == 0:
                return connection
            connection.close()
            os.waitpid(-1, os.WNOHANG)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _watch(pid, connection):
    """Tells the script how the fork ended, and kills the fork if the script or the tests end."""

    def kill_when_left():
        select.select([connection, sys.stdin], [], [])
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_left, daemon=True).start()
    with suppress(OSError):
        connection.sendall(b"%d\n" % pid)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        connection.sendall(b"%d\n" % status)
    os._exit(0)


def _run(arguments, variables, folder):
    """Does what `python` would with these arguments."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    first, *rest = arguments[arguments[0] == "-u" :]
    sys.path[:0] = [folder, *filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = [first, *rest[first in ("-c", "-m") :]]
    if first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.modules.pop(rest[0], None)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")


def main(address, script):
    for name in _IMPORTS:
        import_module(name)
    gc.freeze()  # or each collection in a fork would go through all that was imported
    sys.executable = script
    with _serve(address) as connection, connection.makefile() as requests:
        _, streams, *_ = socket.recv_fds(connection, 1, 3)
        request = json.loads(requests.readline())
        if pid := os.fork():
            _watch(pid, connection)
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    _run(*request)


if __name__ == "__main__":
    main(*sys.argv[1:])
