"""The plan is right, and a run survives where it is not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks.gpu import jobs, models
from benchmarks.gpu.checks import workloads
from benchmarks.gpu.models import TINY, Shape
from benchmarks.gpu.records import Findings
from onetrunk import Trainer
from onetrunk.config.load import load_config
from onetrunk.engine.config import MemoryConfig
from onetrunk.engine.memory.hardware import default_device, release_unused
from onetrunk.engine.memory.planner import Planner
from onetrunk.training.setup import plan_training

_TOLERANCE = 0.15
_SLACK = 2**27  # workspaces and the like, which do not shrink with the job
_RAN_OUT = "Ran out of memory"


def accuracy(name: str, shape: Shape, lora: bool, findings: Findings) -> None:
    _compare(findings, workloads.job(name, shape, lora))


def under_a_limit(name: str, shape: Shape, findings: Findings) -> None:
    """Halfway between the fastest plan and the leanest, with the allocator held to that."""
    config = workloads.job(name, shape, lora=False)
    fastest = plan_training(load_config(config), None).forecast
    leanest = Planner(fastest.job, MemoryConfig(), fastest.hardware).leanest()
    limit = (fastest.peak_bytes + leanest.peak_bytes) // 2 + _SLACK
    findings.note(limit_bytes=limit, unlimited_bytes=fastest.peak_bytes)
    _compare(findings, jobs.changed(config, memory={"limit": limit}))


def _compare(findings: Findings, config: jobs.Config) -> None:
    workloads.measure(findings, config)
    planned, peak = findings.figures["planned_bytes"], findings.figures["peak_bytes"]
    findings.at_most("error", abs(planned / peak - 1), max(_TOLERANCE, _SLACK / peak))
    findings.require(not findings.warned_of(_RAN_OUT), "the plan did not hold: see warnings")


def recovery(findings: Findings) -> None:
    """Something else takes the memory after the plan is made. The step must come out the same."""
    # On a GPU, the update takes gigabytes, which dwarfs what the driver needs for itself.
    rows, tokens = (256, 1024) if default_device().type == "cuda" else (8, 24)
    config = jobs.online(
        model={"name": models.stored("llama"), "precision": "fp32"},
        data={"train": models.texts(TINY, rows, tokens, tokens)},
        method={"rollouts": rows, "batch_size": rows},
        memory={"micro_batch_tokens": 2 * rows * tokens},
    )
    calm, troubled = Trainer(config), Trainer(config)
    for trainer in (calm, troubled):
        jobs.stepped(findings, trainer)
    start, rollouts = jobs.trained(calm), calm.generate()
    scores, is_gpu = calm.score(rollouts), calm.device.type == "cuda"
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    calm.update(rollouts, scores)
    with _filled_device(findings) if is_gpu else _refusing_host(troubled, rows * tokens // 2):
        troubled.update(rollouts, scores)
    findings.require(findings.warned_of(f"{_RAN_OUT} in the update"), "memory never ran out")
    apart = jobs.distance(jobs.trained(troubled), jobs.trained(calm), start)
    findings.at_most("distance", apart, 0.02)


@contextmanager
def _filled_device(findings: Findings) -> Iterator[None]:
    """All of it but half of what the last update took, so that cudaMalloc itself fails."""
    device = default_device()
    release_unused(device)
    needed = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    size = torch.cuda.mem_get_info(device)[0] - needed // 2
    findings.note(needed_bytes=needed, ballast_bytes=size)
    _ballast = torch.empty(size, dtype=torch.uint8, device=device)
    yield


@contextmanager
def _refusing_host(trainer: Trainer, most_tokens: int) -> Iterator[None]:
    """A full host gets a process killed, so a large pass asks for more than any machine has."""

    def allocate(_module: Any, _inputs: Any, output: torch.Tensor) -> None:
        if output.requires_grad and output.shape[:-1].numel() > most_tokens:
            torch.empty(2**60, dtype=torch.uint8)

    with trainer.model.model.layers[0].mlp.register_forward_hook(allocate):
        yield
