"""The small jobs that the checks train, and how two runs are compared."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu import models
from benchmarks.gpu.models import TINY, Shape
from benchmarks.gpu.records import Findings
from onetrunk import Trainer
from onetrunk.core.types import Metrics
from onetrunk.engine.memory.hardware import default_device

Config = dict[str, Any]

# In nats, between a token's log-prob in this precision and in fp32.
GAPS = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.2}


def small_ids(completion_ids: list[list[int]]) -> list[float]:
    """A reward that costs nothing, and differs between the samples of a random model."""
    return [-(sum(ids) % 7) / 7 for ids in completion_ids]


def changed(config: Config, **sections: Any) -> Config:
    return config | {
        name: {**config.get(name, {}), **keys} if isinstance(keys, dict) else keys
        for name, keys in sections.items()
    }


def on_device(family: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Config:
    """The keys of `model` for one that is too large to be worth writing to disk."""
    model = models.built(family, shape, default_device(), dtype)
    return {"name": model, "tokenizer": models.tokenizer(shape)}


def online(shape: Shape = TINY, **sections: Any) -> Config:
    """PPO on prompts and responses of uneven lengths."""
    config = {
        "data": {"train": models.texts(shape, 8, 2, 24), "held_out": 0, "cache": False},
        "method": {"name": "ppo", "rollouts": 8, "batch_size": 4, "update_epochs": 1},
        "generation": {"max_new_tokens": 8, "stop_ids": models.stop_ids(shape, 8)},
        "rewards": [small_ids],
        # With a smaller eps, Adam would blow up the rounding noise in a gradient that is really 0.
        "optimizer": {"lr": 1e-3, "eps": 1e-4, "schedule": "constant"},
        "run": {"steps": 4, "keep_checkpoints": 0},
    }
    return changed(config, **sections)


def supervised(**sections: Any) -> Config:
    """Each batch is all of the data."""
    sides = zip(models.texts(TINY, 6, 2, 24), models.texts(TINY, 6, 1, 12, seed=1), strict=True)
    rows = [{"prompt": prompt, "completion": f" {completion}"} for prompt, completion in sides]
    config = {key: online()[key] for key in ("data", "optimizer", "run")}
    config = changed(config, data={"train": rows}, method={"name": "sft", "batch_size": len(rows)})
    return changed(config, **sections)


def runner(trainer: Trainer) -> Any:
    return trainer._training.runner


def stepped(findings: Findings, trainer: Trainer) -> Metrics:
    """With the seconds of each phase, and of the whole."""
    clock = trainer._training.clock
    clock.take()
    with clock.timing("other"):
        metrics = trainer.update()
        if trainer.device.type == "cuda":  # the last optimizer step is still under way
            torch.cuda.synchronize(trainer.device)
    norm, skipped = metrics["grad_norm"], metrics["skipped_updates"]
    findings.require(0 < norm < math.inf, f"the gradient's norm is {norm} in step {trainer.step}")
    findings.require(not skipped, f"step {trainer.step} skipped {skipped} updates")
    phases = clock.take()
    return {**metrics, **phases, "seconds": sum(phases.values())}


def seconds_of(metrics: Metrics) -> Metrics:
    return {key: value for key, value in metrics.items() if key.startswith("seconds")}


def trained(trainer: Trainer) -> Tensor:
    """A copy of all that trains, as one vector."""
    weights = runner(trainer).network.parameters()
    return torch.cat([weight.detach().flatten() for weight in weights if weight.requires_grad])


def distance(found: Tensor, expected: Tensor, start: Tensor) -> float:
    """As a share of the way trained. A GPU's sums have no fixed order, so no two runs are equal."""
    return ((found - expected).norm() / (expected - start).norm()).item()
