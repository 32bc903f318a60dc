"""A vLLM server of the run's own: its command, its environment, and an end that leaves nothing."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from onetrunk.core.errors import UsageError, harmless
from onetrunk.sampling.config import TOKEN_VARIABLE, SamplerConfig

PLUGIN = "onetrunk_vllm"

_LOOPBACK = "127.0.0.1"
_SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": _LOOPBACK,  # or it finds its address by opening a socket to a public one
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}
# It is no rank of the run, and it cannot sleep under torch's expandable segments.
_NOT_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|(MASTER|TORCHELASTIC)_.*|PYTORCH_\w*ALLOC_CONF"
    r"|VLLM_API_KEY"
)
# A process of its own, since a killed run cannot tidy up and a hung server would not.
_REAPER = """
import os, shutil, sys, time
parent, group, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
while os.getppid() == parent:
    time.sleep(0.2)
try:
    os.killpg(group, 9)
finally:
    shutil.rmtree(folder, ignore_errors=True)
"""
_FINDS_VLLM = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm').origin)"
_ERROR_LINE = re.compile(r"\b\w*(Error|Exception)\b: .*|\berror: .*")
_SECONDS_TO_END = 5
_LINES_SHOWN, _LOG_BYTES = 3, 2**16


def find_python(config: SamplerConfig) -> Path:
    """Find the interpreter that has vLLM, given as itself or as its environment's folder."""
    python = Path(shutil.which(config.python or sys.executable) or config.python or "")
    python = python / "bin" / "python" if python.is_dir() else python
    if not (python.is_file() and os.access(python, os.X_OK)):
        raise UsageError(f"sampler.python: there is no interpreter {python}.")
    if subprocess.run([python, "-P", "-c", _FINDS_VLLM], capture_output=True).returncode:
        raise UsageError(
            f"sampler.python: {python} has no vLLM. Its pins differ from onetrunk's, so install it "
            "in an environment of its own, and name that with this key."
        )
    return python.absolute()


class ServerProcess:
    def __init__(
        self, python: Path, flags: Sequence[str], variables: Mapping[str, str], folder: Path
    ) -> None:
        """Start the server. If this process is killed, the server and the folder go too."""
        with socket.create_server((_LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        self.url, self.token = f"http://{_LOOPBACK}:{port}", secrets.token_hex(32)
        shutil.copyfile(Path(__file__).with_name("plugin.py"), folder / f"{PLUGIN}.py")
        inherited = {k: v for k, v in os.environ.items() if not _NOT_INHERITED.fullmatch(k)}
        for name, first in (("PATH", python.parent), ("PYTHONPATH", folder)):
            inherited[name] = os.pathsep.join(filter(None, [str(first), inherited.get(name)]))
        command = [str(python), "-P", "-m", "vllm.entrypoints.launchers.api_server.entry", *flags]
        command += [
            "--host",
            _LOOPBACK,
            "--port",
            str(port),
            "--middleware",
            f"{PLUGIN}.RequireToken",
        ]
        self._log = folder / "server.log"
        with self._log.open("wb") as log:
            self._server = subprocess.Popen(
                command,
                cwd=folder,
                env={**inherited, **_SETTINGS, **variables, TOKEN_VARIABLE: self.token},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        watched = map(str, (os.getpid(), self._server.pid, folder))
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _REAPER, *watched],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def has_ended(self) -> bool:
        return self._server.poll() is not None

    def describe_failure(self) -> str:
        """Say how the server ended, if it has, and which errors it logged last."""
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(1)  # its connections close first
        code, told = self._server.returncode, ""
        if code is not None:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "has ended"
            told = f" It {how}{', as happens for want of memory' * (code == -signal.SIGKILL)}."
        with self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - _LOG_BYTES, 0))
            found = _ERROR_LINE.finditer(harmless(log.read().decode(errors="replace")))
        errors = list(dict.fromkeys(error[0][:400] for error in found))[-_LINES_SHOWN:]
        return told + "".join(f"\n  {line}" for line in errors)

    def stop(self) -> None:
        """End the whole group. Asked, it frees its shared memory, but it may hang instead."""
        self._server.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(_SECONDS_TO_END)
        with suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGKILL)
        self._reaper.kill()
        for process in (self._server, self._reaper):
            process.wait()
