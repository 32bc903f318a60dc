"""What each of two processes holds on every engine, and how much faster DDP is than one."""

import argparse
import gc
import os
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.onetrunk_side import config_of
from benchmarks.workloads import WORKLOADS, Workload
from onetrunk import Trainer
from onetrunk.engine import ranks
from onetrunk.engine.backends.base import Engine
from onetrunk.engine.memory.hardware import peak_bytes
from onetrunk.engine.ranks.launch import launch

ENGINES = {
    "One process": {},
    "DDP": {"engine": "ddp"},
    "ZeRO-1": {"zero_stage": 1},
    "ZeRO-2": {"zero_stage": 2},
    "ZeRO-3": {"zero_stage": 3},
    "FSDP2": {"engine": "fsdp"},
}
MOST_HELD, LEAST_SPEED_UP = 0.55, 1.6
_SMALL = Workload(rollouts=4, prompt_tokens=16, new_tokens=8, batch_size=4, update_epochs=1)


def _trainer(workload: Workload, distributed: dict[str, Any]) -> Trainer:
    unused = Path(tempfile.gettempdir(), "onetrunk-benchmark")  # nothing is saved
    return Trainer(
        config_of(workload, workload.prompts(None), unused) | {"distributed": distributed}
    )


def _live_bytes() -> int:
    """Of every tensor in the process, so an engine's own copies and buffers count too."""
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    local = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
    storages = [t.untyped_storage() for t in local if not (t.is_meta or t.is_sparse)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _held(workload: Workload, distributed: dict[str, Any]) -> list[tuple[int, int, int]]:
    """Just before the second optimizer step, when gradients and optimizer state both exist."""
    trainer, found, step = _trainer(workload, distributed), [], Engine.step

    def measuring(engine: Engine, lr: float) -> float:
        found.append(_live_bytes())
        return step(engine, lr)

    trainer.update()
    with patch.object(Engine, "step", measuring):
        trainer.update()
    planned = trainer._training.runner.budget.forecast.peak_bytes
    return ranks.all_gather((found[0], peak_bytes(trainer.device), planned))


def _seconds(workload: Workload, steps: int) -> float:
    trainer, times = _trainer(workload, {}), []
    for _ in range(steps):
        start = time.perf_counter()
        trainer.update()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def memory(model: str) -> bool:
    print("| Engine | Held | Share | Peak | Planned |\n|---|---|---|---|---|")
    held = {}
    for name, distributed in ENGINES.items():
        work = partial(_held, replace(_SMALL, model=model), distributed)
        held[name], *peaks = map(max, zip(*launch(1 + bool(distributed), 600, work), strict=True))
        share = held[name] / held["One process"]
        sizes = [f"{size / 2**30:.2f}" for size in (held[name], *peaks)]
        print(f"| {name} | {sizes[0]} | {share:.1%} | {sizes[1]} | {sizes[2]} |", flush=True)
    return max(held["FSDP2"], held["ZeRO-3"]) <= MOST_HELD * held["One process"]


def speed(model: str, steps: int) -> bool:
    work = partial(_seconds, replace(WORKLOADS["long"], model=model, limit="auto"), steps)
    one, two = (launch(count, 600, work) for count in (1, 2))
    print(f"`long`: {one:.1f} s a step in one process, {two:.1f} s in two: {one / two:.2f}x")
    return one / two >= LEAST_SPEED_UP


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "speed"])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    is_lean = arguments.only == "speed" or memory(arguments.model)
    is_fast = arguments.only == "memory" or speed(arguments.model, arguments.steps)
    sys.exit(not (is_lean and is_fast))
