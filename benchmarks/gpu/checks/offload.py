"""What is offloaded waits in pinned host memory, and training is the same as without."""

from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

from torch import Tensor

from benchmarks.gpu import jobs, models
from benchmarks.gpu.models import Shape
from benchmarks.gpu.records import Findings
from onetrunk import Trainer
from onetrunk.engine.memory import offload

_EVERYTHING = ["rewards", "reference", "mask_policy", "optimizer"]


def changes_nothing(shape: Shape, optimizer: str, findings: Findings) -> None:
    ends = {}
    for way in ("resident", "plain", "overlapped"):
        config = jobs.online(
            shape,
            model=jobs.on_device("llama", shape) | {"precision": "fp32"},
            method={"name": "nlpo", "batch_size": 8, "mask": {"top_k": 100, "refresh_every": 1}},
            rewards=[jobs.small_ids, {"model": models.stored("judge")}],
            optimizer={"name": optimizer, "lr": 5e-5},
            memory={"offload": [] if way == "resident" else _EVERYTHING},
        )
        with patch.object(offload, "link_to", offload.Link) if way == "plain" else nullcontext():
            trainer = Trainer(config)
            start = jobs.trained(trainer)
            # The first step makes the optimizer's state, and the second pins it.
            last = [jobs.stepped(findings, trainer) for _ in range(3)][-1]
        ends[way] = jobs.trained(trainer)
        findings.note(**{way: jobs.seconds_of(last)})
    for way in ("plain", "overlapped"):
        findings.at_most(f"{way}_distance", jobs.distance(ends[way], ends["resident"], start), 0.02)
    findings.require(not findings.warned_of("memory.offload:"), "offload fell back: see warnings")
    for part, tensors in _idle(trainer).items():
        findings.require(tensors and all(t.is_cpu for t in tensors), f"{part} is not on the host")
        if trainer.device.type == "cuda":
            findings.require(all(t.is_pinned() for t in tensors), f"{part} is not pinned")


def _idle(trainer: Trainer) -> dict[str, list[Any]]:
    runner, (judge,) = jobs.runner(trainer), trainer._training._scorer.scorer_models
    network = runner.network
    return {
        "rewards": list(judge._classifier.parameters()),
        "reference": offload.own_weights(network.reference, network.policy),
        "mask_policy": offload.own_weights(network.mask_policy, network.policy),
        "optimizer": [
            value
            for weight, state in runner.engine._optimizer.state.items()
            for value in state.values()
            if isinstance(value, Tensor) and value.ndim and value.shape == weight.shape
        ],
    }
