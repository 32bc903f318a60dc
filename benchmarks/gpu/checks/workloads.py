"""The benchmark's workloads, on larger models."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.gpu import jobs, models
from benchmarks.gpu.models import SHAPES, TINY, Shape
from benchmarks.gpu.records import Findings
from benchmarks.onetrunk_side import config_of
from onetrunk import Trainer
from onetrunk.core.ops.precision import Numerics
from onetrunk.engine.memory.hardware import default_device, peak_bytes, release_unused
from onetrunk.engine.memory.peaks import GPU_RUNTIME

_NAMES = ("long", "group", "short", "seq2seq", "pairs", "long-top2", "ragged", "seq2seq-nlpo")
WORKLOADS = {name: workloads.WORKLOADS[name] for name in _NAMES}
WORKLOADS["nlpo-base"] = replace(
    WORKLOADS["seq2seq-nlpo"], rollouts=64, new_tokens=100, batch_size=64, update_epochs=1
)
_LORA_RANK = 16


def timed(name: str, shape: Shape, findings: Findings) -> None:
    # Training all of 7B takes 125 GB before any activations.
    measure(findings, job(name, shape, lora=shape == SHAPES["7B"]))


def job(name: str, shape: Shape, lora: bool) -> jobs.Config:
    workload = replace(WORKLOADS[name], precision="auto")
    if lora and not workload.top_layers:
        workload = replace(workload, lora_rank=_LORA_RANK)
    if shape == TINY:
        rows = {key: min(getattr(workload, key), 16) for key in ("rollouts", "batch_size")}
        top = workload.top_layers and 1
        workload = replace(workload, prompt_tokens=16, new_tokens=6, top_layers=top, **rows)
    is_frozen = workload.lora_rank or workload.top_layers
    dtype = Numerics.of(default_device(), "auto", None).dtype if is_frozen else torch.float32
    config = jobs.changed(
        config_of(workload, _rows(workload, shape), Path("unused")),
        model=jobs.on_device("t5" if "t5" in workload.model else "llama", shape, dtype),
        data={"cache": False},
        run={"keep_checkpoints": 0},
    )
    if workload.has_pairs:
        return config
    stops = models.stop_ids(shape, workload.new_tokens) if workload.articles else []
    return jobs.changed(config, generation={"stop_ids": stops}, rewards=[jobs.small_ids])


def measure(findings: Findings, config: jobs.Config) -> None:
    """Two steps. The first makes the optimizer's state and loads kernels, so the second counts."""
    device = default_device()
    release_unused(device)
    if is_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    trainer = Trainer(config)
    method, forecast = trainer.config.method, jobs.runner(trainer).budget.forecast
    findings.note(
        weights=sum(weight.numel() for weight in trainer.model.parameters()),
        trains=trainer.config.model.way_of_training,
        precision=forecast.job.model.numerics.precision,
        settings=forecast.settings,
    )
    # For DPO, a step is one pass over the pairs.
    updates = len(config["data"]["train"]) // method.batch_size if method.name == "dpo" else 1
    for label in ("first_step", "step"):
        parts = [jobs.seconds_of(jobs.stepped(findings, trainer)) for _ in range(updates)]
        findings.note(**{label: {key: sum(part[key] for part in parts) for key in parts[0]}})
    findings.note(
        fast_paths=trainer.fast_paths,
        peak_bytes=peak_bytes(device),
        planned_bytes=forecast.in_use_bytes - GPU_RUNTIME * is_gpu,
        planned_process_bytes=forecast.peak_bytes,
    )
    if is_gpu:
        free, total = torch.cuda.mem_get_info(device)
        findings.note(
            reserved_bytes=torch.cuda.max_memory_reserved(device),
            context_bytes=total - free - torch.cuda.memory_reserved(device),
        )


def _rows(workload: workloads.Workload, shape: Shape) -> list[Any]:
    """Texts of uneven lengths stand in for real articles."""
    count = workload.rollouts // workload.samples_per_prompt

    def texts(most: int, seed: int) -> list[str]:
        return models.texts(shape, count, most // 4 if workload.articles else most, most, seed)

    prompts = texts(workload.prompt_tokens, 0)
    if not workload.has_pairs:
        return prompts
    sides = zip(prompts, texts(workload.new_tokens, 1), texts(workload.new_tokens, 2), strict=True)
    return [{"prompt": p, "chosen": f" {good}", "rejected": f" {bad}"} for p, good, bad in sides]
