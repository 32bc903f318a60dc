"""What cuDNN's attention, which onetrunk switches off, would do to steps on uneven lengths."""

import traceback
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu import jobs, models
from benchmarks.gpu.checks import workloads
from benchmarks.gpu.models import Shape
from benchmarks.gpu.records import Findings
from onetrunk import Trainer
from onetrunk.engine.memory import budget

_STEPS = 3
_MOST_SECONDS = 20  # after which a side starts no more steps, to leave time for the workloads
_ALIKE = 0.1  # as a share of the gradient's norm


def compare(shape: Shape, findings: Findings) -> None:
    """Time steps both ways. What goes wrong only with cuDNN is recorded, and fails nothing."""
    # Otherwise the side that goes first would pay for loading the kernels that both use.
    jobs.stepped(findings, Trainer(workloads.job("ragged", shape, lora=False)))
    ours: dict[str, Any] = {}
    theirs: dict[str, Any] = {}
    findings.note(without_cudnn=ours, with_cudnn=theirs)
    expected = _measure(shape, findings, ours)
    findings.require(ours["finite"], "without cuDNN, a gradient is not finite")
    findings.require(not ours["used_cudnn"], f"cuDNN is switched off, but {ours['kernels']} ran")
    aside = Findings()
    try:
        with patch.object(budget, "without_cudnn_attention", nullcontext):
            found = _measure(shape, aside, theirs)
    except Exception:
        aside.problems.append(traceback.format_exc())
    else:
        error = ((found - expected).norm() / expected.norm()).item()
        findings.note(gradient_error=error, gradients_alike=error <= _ALIKE)
    theirs["problems"] = aside.problems


def _measure(shape: Shape, findings: Findings, figures: dict[str, Any]) -> Tensor:
    """Fill in one side's figures, and return its gradient of a batch that both sides share."""
    figures["steps"], figures["finite"] = [], True
    _time_steps(shape, findings, figures)
    # The two sides may sample other tokens, so gradients are compared on pairs, which are given.
    trainer, gradients = Trainer(workloads.job("pairs", shape, lora=False)), []

    def keep(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        gradients.extend(w.grad.flatten().clone() for w in weights if w.grad is not None)

    with register_optimizer_step_pre_hook(keep), profile(activities=[ProfilerActivity.CPU]) as seen:
        norm = jobs.stepped(findings, trainer)["grad_norm"]
    kernels = sorted({e.key for e in seen.key_averages() if "::_scaled_dot_product_" in e.key})
    # An update whose gradient is not finite is skipped, and never reaches the optimizer.
    gradient = torch.cat(gradients).cpu() if gradients else torch.tensor(torch.nan)
    gradient *= norm / gradient.norm()  # as it was before clipping
    figures["finite"] &= bool(gradient.isfinite().all())
    figures |= {"kernels": kernels, "used_cudnn": any("cudnn" in name for name in kernels)}
    return gradient


def _time_steps(shape: Shape, findings: Findings, figures: dict[str, Any]) -> None:
    """Time PPO with new prompts in each step, as in a real run, since cuDNN plans by shape."""
    config = workloads.job("ragged", shape, lora=False)
    count, most = _STEPS * config["method"]["rollouts"], config["data"]["max_prompt_tokens"]
    prompts = models.texts(shape, count, most // 4, most, seed=1)
    trainer = Trainer(jobs.changed(config, data={"train": prompts}))
    for _ in range(_STEPS):
        metrics = jobs.stepped(findings, trainer)
        figures["steps"].append(jobs.seconds_of(metrics))
        figures["finite"] &= metrics["grad_norm"] < torch.inf and not metrics["skipped_updates"]
        if sum(step["seconds"] for step in figures["steps"]) > _MOST_SECONDS:
            break
