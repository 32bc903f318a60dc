"""Where a step's seconds go on a CPU, by phase and by kind of operation."""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks import markdown
from benchmarks.job import THREADS
from benchmarks.onetrunk_side import config_of
from benchmarks.operations import KINDS, NO_PHASE, OPTIMIZER, PHASE, seconds_by_kind
from benchmarks.workloads import WORKLOADS, Workload
from onetrunk import Trainer
from onetrunk.engine.backends.base import Engine


class _Phases:
    """Stands in for the trainer's clock: marks each phase, and counts its time in the kernel."""

    def __init__(self) -> None:
        self.system: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start, counted = os.times().system, sum(self.system.values())
        with record_function(PHASE + phase):
            yield
        inner = sum(self.system.values()) - counted
        self.system[phase] += max(0.0, os.times().system - start - inner)


def profiled(workload: Workload, prompts: list[Any], folder: Path) -> str:
    """Of the third step. The second shows what the profiler itself costs."""
    trainer, phases = Trainer(config_of(workload, prompts, folder)), _Phases()

    def step() -> float:
        start = time.perf_counter()
        for _ in range(workload.rollouts // workload.batch_size if workload.has_pairs else 1):
            trainer.update()
        return time.perf_counter() - start

    _, plain = step(), step()
    with (
        patch.object(trainer._training, "clock", phases),
        patch.object(Engine, "step", record_function(OPTIMIZER)(Engine.step)),
        profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler,
        phases.timing(NO_PHASE),
    ):
        watched = step()
    vocabulary = len(trainer.model.get_output_embeddings().weight)
    return (
        f"{table(seconds_by_kind(profiler.events(), vocabulary), phases.system)}\n\n"
        f"The step took {watched:.1f} s, and {plain:.1f} s without the profiler. System time is "
        "summed over the threads, and is already in the rows above it."
    )


def table(seconds: dict[tuple[str, str], float], system: dict[str, float]) -> str:
    whole = sum(seconds.values())
    phases = sorted(dict.fromkeys(phase for phase, _ in seconds), key=NO_PHASE.__eq__)
    rows = {kind: [seconds.get((phase, kind), 0.0) for phase in phases] for kind in KINDS}
    rows["All"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    rows["System time"] = [system[phase] for phase in phases]
    lines = [markdown.header(["Seconds", *map(str.capitalize, phases), "All", "Share"])]
    for name, parts in rows.items():
        cells = [f"{part:.2f}" for part in (*parts, sum(parts))]
        lines.append(markdown.row([name, *cells, f"{sum(parts) / whole:.0%}"]))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profile", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, help="the folder that holds the DeFacto sets")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    if workload.articles and not (options.data and (options.data / workload.articles).is_file()):
        parser.error(f"{options.workload} needs --data, a folder that holds {workload.articles}")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the host's clock does not see a GPU's work
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as folder:
        print(profiled(workload, workload.prompts(options.data), Path(folder)))


if __name__ == "__main__":
    main()
