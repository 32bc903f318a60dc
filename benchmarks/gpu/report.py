"""The JSON file. It is written again after each result, so a run that is killed leaves one too."""

import json
import platform
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from threading import Lock
from typing import Any

import psutil
import torch

from benchmarks.gpu.records import Check, Result
from onetrunk.core.files import write_text
from onetrunk.core.versions import installed_version

FAILED, UNFINISHED = 1, 3  # exit statuses; 2 is argparse's
_LIBRARIES = ("onetrunk", "transformers", "peft", "deepspeed", "bitsandbytes")


class Report:
    def __init__(self, file: Path, checks: Iterable[Check], start: float) -> None:
        self._file, self._start, self._lock = file, start, Lock()
        self._machine = _machine()
        unreached = Result("out of time", "the run ended before it had a result")
        self._results = {check.name: unreached for check in checks}
        self._write()

    def add(self, check: Check, result: Result) -> None:
        with self._lock:
            self._results[check.name] = result
            self._write()
            why = result.reason.strip().rpartition("\n")[2]
            line = f"{result.status:<12}{check.name:<32}{result.seconds:6.1f} s  {why}"
            print(line.rstrip(), flush=True)

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.status for result in self._results.values())

    @property
    def exit_status(self) -> int:
        return FAILED if self.counts["failed"] else UNFINISHED if self.counts["out of time"] else 0

    def _write(self) -> None:
        content = {
            "machine": self._machine,
            "seconds": time.monotonic() - self._start,
            "counts": self.counts,
            "checks": {name: asdict(result) for name, result in self._results.items()},
        }
        # JSON has no NaN, which a failed check may well have measured.
        content = json.loads(json.dumps(content), parse_constant=str)
        write_text(self._file, json.dumps(content, indent=1))


def _machine() -> dict[str, Any]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {
        "gpus": [
            {"name": gpu.name, "bytes": gpu.total_memory, "capability": f"{gpu.major}.{gpu.minor}"}
            for gpu in map(torch.cuda.get_device_properties, range(count))
        ],
        "cores": psutil.cpu_count(),
        "host_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        "cudnn": _find_cudnn_version(),
        "torch": torch.__version__,
        **{name: installed_version(name) for name in _LIBRARIES},
    }


def _find_cudnn_version() -> int | str | None:
    try:
        return torch.backends.cudnn.version()
    except RuntimeError as error:  # another cuDNN comes first on the library path
        return str(error)
