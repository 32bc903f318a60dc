"""Planning a training's memory, and suggesting other settings if it does not fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from onetrunk.config.importers.launchers.reconcile import find_obstacles
from onetrunk.config.schema import Config
from onetrunk.engine.config import MemoryConfig
from onetrunk.engine.memory.hardware import Hardware, hardware_for
from onetrunk.engine.memory.job import Job, Plan, Setup
from onetrunk.engine.memory.planner import Forecast, Planner
from onetrunk.engine.memory.verdict import PlanReport
from onetrunk.model.config import LoraConfig
from onetrunk.training.base import Training

# Each key of `model` that saves memory, with the flag that sets it and its value.
_SAVERS: dict[str, tuple[str, Any]] = {
    "lora": ("--model.lora.rank 16", LoraConfig(rank=16)),
    "top_layers": ("--model.top_layers 2", 2),
    "precision": ("--model.precision bf16", "bf16"),
    "quantization": ("--model.quantization nf4", "nf4"),
}
_COMBINATIONS = (
    ("lora",),
    ("top_layers",),
    ("precision",),
    ("lora", "precision"),
    ("lora", "precision", "quantization"),
)
_PROCESS_COUNTS = (2, 4, 8, 16, 32, 64)


def plan_memory(
    training: Training,
    setup: Setup,
    processes: int,
    imagined: bool = False,
    earlier: Plan | None = None,
) -> PlanReport:
    """Choose a memory plan. An `earlier` one stays while it fits, to keep the same rounding."""
    config = training.config
    # The job comes first, so that the libraries that it imports count as in use.
    job = replace(training.job(config), setup=setup)
    hardware = hardware_for(config.memory, training.device, processes, imagined).least_of_all()
    is_allowed = earlier and setup.allows(earlier.engine, earlier.offload)
    if earlier and is_allowed and (forecast := Forecast(job, earlier, hardware)).fits:
        return PlanReport(forecast)
    forecast = Planner(job, config.memory, hardware).best()
    if forecast.fits:
        return PlanReport(forecast)
    return PlanReport(forecast, dict(_forecast_alternatives(training, job, hardware)))


def _forecast_alternatives(
    training: Training, job: Job, hardware: Hardware
) -> Iterator[tuple[str, Forecast]]:
    config, automatic = training.config, MemoryConfig()

    def leanest(job: Job, hardware: Hardware = hardware) -> Forecast:
        return Planner(job, automatic, hardware).leanest()

    if by_hand := config.memory.by_hand:
        yield " ".join(f"--memory.{key} auto" for key in by_hand), leanest(job)
    for flags, changed in _list_leaner_configs(config, job):
        with suppress(ValueError):  # the model, or peft, does not allow it
            engines = tuple(e for e in job.setup.engines if not any(find_obstacles(changed, e, {})))
            if engines:
                setup = replace(job.setup, engines=engines)
                yield flags, leanest(replace(training.job(changed), setup=setup))
    if job.critic and not job.is_second_order:
        yield "--method.critic shared", leanest(replace(job, critic=None))
    can_shard = not (hardware.is_cpu or job.model.numerics.quantization)
    if can_shard and not any(find_obstacles(config, "fsdp", {})):
        job = replace(job, setup=Setup(("fsdp",)))
        counts = [count for count in _PROCESS_COUNTS if count >= hardware.processes]
        for count in counts:
            forecast = leanest(job, replace(hardware, processes=count))
            if forecast.fits or count == counts[-1]:
                yield f"--distributed.processes {count} --distributed.engine fsdp", forecast
                break


def _list_leaner_configs(config: Config, job: Job) -> Iterator[tuple[str, Config]]:
    model = config.model
    is_stored = isinstance(model.name, str) and not model.random_init
    has = {
        "lora": model.lora,
        "top_layers": model.top_layers and model.top_layers <= 2,
        "precision": job.model.numerics.is_mixed,
        "quantization": model.quantization == "nf4" or not is_stored,
    }
    news = (tuple(key for key in keys if not has[key]) for keys in _COMBINATIONS)
    for keys in filter(None, dict.fromkeys(news)):
        changed = model.model_copy(update={key: _SAVERS[key][1] for key in keys})
        flags = " ".join(_SAVERS[key][0] for key in keys)
        yield flags, config.model_copy(update={"model": changed})
    if not job.has_8bit_optimizer and not model.lora:
        optimizer = config.optimizer.model_copy(update={"name": "adamw_8bit"})
        yield "--optimizer.name adamw_8bit", config.model_copy(update={"optimizer": optimizer})
