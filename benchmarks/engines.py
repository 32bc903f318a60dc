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
from typing import Any, NamedTuple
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
    "DDP": {"engine": "ddp"},
    "ZeRO-1": {"zero_stage": 1},
    "ZeRO-2": {"zero_stage": 2},
    "ZeRO-3": {"zero_stage": 3},
    "FSDP2": {"engine": "fsdp"},
}
SHARDING = ("ZeRO-3", "FSDP2")
MOST_HELD, MOST_LARGE_PEAK, LEAST_SPEED_UP = 0.55, 0.7, 1.6
GPT2 = "openai-community/gpt2"
_SMALL = Workload(rollouts=4, prompt_tokens=16, new_tokens=8, batch_size=4, update_epochs=1)
# 735M weights. Only half of its blocks train, since DDP would need over 11 GiB in each process.
_LARGE = {"n_embd": 1280, "n_head": 20, "n_layer": 34}


class Sizes(NamedTuple):
    held: int
    peak: int  # of loading and two steps
    planned: int
    saving_peak: int  # with a save after those
    saving_planned: int


def _config(workload: Workload) -> dict[str, Any]:
    unused = Path(tempfile.gettempdir(), "onetrunk-benchmark")  # no checkpoint is written
    return config_of(workload, workload.prompts(None), unused)


def _large_config() -> dict[str, Any]:
    """SFT on the top half of a random GPT-2's blocks."""
    config, top_half = _config(_SMALL), _LARGE["n_layer"] // 2
    rows = [{"prompt": text, "completion": " yes" * 7} for text in config["data"]["train"]]
    return {
        "model": {"name": GPT2, "random_init": True, "load_kwargs": _LARGE, "top_layers": top_half},
        "data": config["data"] | {"train": rows},
        "method": {"name": "sft", "batch_size": len(rows)},
        "optimizer": config["optimizer"],
        "run": config["run"] | {"steps": 2},
    }


def _live_bytes() -> int:
    """Of every tensor in the process, so an engine's own copies and buffers count too."""
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    local = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
    storages = [t.untyped_storage() for t in local if not (t.is_meta or t.is_sparse)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _measure(config: dict[str, Any], folder: str) -> Sizes:
    """Return the fuller process's sizes, with what it holds before the second optimizer step."""
    trainer, held, step = Trainer(config), [], Engine.step

    def measuring(engine: Engine, lr: float) -> float:
        held.append(_live_bytes())
        return step(engine, lr)

    trainer.update()
    with patch.object(Engine, "step", measuring):
        trainer.update()
    forecast, peak = trainer._training.runner.budget.forecast, peak_bytes(trainer.device)
    trainer.save(folder)
    own = held[0], peak, forecast.steady_bytes, peak_bytes(trainer.device), forecast.peak_bytes
    return Sizes(*map(max, zip(*ranks.all_gather(own), strict=True)))


def _seconds(workload: Workload, steps: int) -> float:
    trainer, times = Trainer(_config(workload)), []
    for _ in range(steps):
        start = time.perf_counter()
        trainer.update()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def memory(config: dict[str, Any], engines: list[str], most_peak: float) -> bool:
    """Print a row for each engine, and return whether sharding saves enough against DDP."""
    print("| Engine | Held | Peak | Share of DDP's | Planned | With saving | Planned |")
    print("|---|---|---|---|---|---|---|")
    found, is_lean = {}, True
    for name in dict.fromkeys(["DDP", *engines]):
        with tempfile.TemporaryDirectory() as folder:
            work = partial(_measure, config | {"distributed": ENGINES[name]}, folder)
            found[name] = own = launch(2, 600, work)
        held, share = own.held / found["DDP"].held, own.peak / found["DDP"].peak
        is_lean &= name not in SHARDING or (held <= MOST_HELD and share <= most_peak)
        cells = [f"{size / 2**30:.2f}" for size in own]
        print(f"| {' | '.join([name, *cells[:2], f'{share:.0%}', *cells[2:]])} |", flush=True)
    return is_lean


def speed(model: str, steps: int) -> bool:
    work = partial(_seconds, replace(WORKLOADS["long"], model=model, limit="auto"), steps)
    one, two = (launch(count, 600, work) for count in (1, 2))
    print(f"`long`: {one:.1f} s a step in one process, {two:.1f} s in two: {one / two:.2f}x")
    return one / two >= LEAST_SPEED_UP


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "large", "speed"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="to compare with DDP")
    parser.add_argument("--model", default=GPT2, help="for memory and speed")
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    small = _config(replace(_SMALL, model=given.model))
    parts = {
        "memory": partial(memory, small, given.engines or list(ENGINES), 1),
        "large": partial(memory, _large_config(), given.engines or ["FSDP2"], MOST_LARGE_PEAK),
        "speed": partial(speed, given.model, given.steps),
    }
    met = [part() for name, part in parts.items() if given.only in (None, name)]
    sys.exit(not all(met))
