"""What passes between the benchmark and the fresh process that runs one side of a workload."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.workloads import Workload

THREADS = 2
STEPS = 4  # the last three give the median
LEARNING_RATE = 1e-6


class Step(NamedTuple):
    seconds: float
    prompt_tokens: int = 0
    response_tokens: int = 0
    sampling_seconds: float = 0


class Result(NamedTuple):
    steps: list[Step]
    peak_bytes: int

    @property
    def timed(self) -> list[Step]:
        """The last three. The first pays for the optimizer too, which a median of three drops."""
        return self.steps[-3:] if len(self.steps) > 2 else self.steps[1:]

    @property
    def seconds(self) -> float:
        return median(step.seconds for step in self.timed)

    @property
    def sampling_rate(self) -> float:
        """Sampled tokens a second."""
        return median(step.response_tokens / step.sampling_seconds for step in self.timed)


def launch(python: Path, side: str, workload: Workload, prompts: list[str], steps: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job.json")
        file.write_text(json.dumps([asdict(workload), prompts, steps]))
        command = [python, "-m", f"benchmarks.{side}", file]
        ran = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
        if ran.returncode:
            sys.exit(f"{side} ended with status {ran.returncode}:\n{ran.stderr}")
        measured, peak = json.loads(file.read_text())
    return Result([Step(*step) for step in measured], peak)


def serve(run: Callable[[Workload, list[str], int, Path], list[Step]]) -> None:
    """The other end of `launch`. `run` also gets a folder to write in."""
    import torch

    torch.set_num_threads(THREADS)
    file = Path(sys.argv[1])
    workload, prompts, steps = json.loads(file.read_text())
    measured = run(Workload(**workload), prompts, steps, file.parent)
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    file.write_text(json.dumps([measured, peak]))
