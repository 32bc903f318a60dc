"""From the config and the launcher's settings to one config, and the engines that can run it."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from onetrunk.config.importers.launchers.accelerate import add_accelerate, deepspeed_file_in
from onetrunk.config.importers.launchers.deepspeed import DeepSpeedFile
from onetrunk.config.importers.launchers.settings import LauncherSetting, LauncherSettings
from onetrunk.config.schema import Config
from onetrunk.core.errors import UsageError
from onetrunk.core.versions import require_extra
from onetrunk.engine.config import EngineKind, Idle
from onetrunk.engine.memory.job import SHARDING, Setup, offload_obstacle
from onetrunk.methods.trpo import TRPOConfig

logger = logging.getLogger(__name__)

_STAGES: dict[int | str, tuple[EngineKind, ...]] = {
    1: ("zero1",),
    2: ("zero2",),
    3: ("zero3",),
    "auto": ("zero1", "zero2", "zero3"),
}
# With these keys the config can leave the choice open, by "auto" or None.
_OPEN = (
    *("model.precision", "memory.checkpointing", "optimizer.lr", "optimizer.schedule"),
    *("distributed.engine", "distributed.zero_stage", "run.steps"),
)


def reconcile_launcher(config: Config, processes: int) -> tuple[Config, Setup]:
    launcher, merged = _read_launcher(config, processes), config
    origins: dict[str, str] = {}
    for key, setting in launcher.keys:
        merged = _apply_setting(merged, key, setting, origins.get(key, key))
        origins.setdefault(key, setting.source)
    for source, precision in launcher.not_precisions:
        if merged.model.precision == precision:
            raise _conflict(
                source, "false", origins.get("model.precision", "model.precision"), precision
            )
    if isinstance(merged.method, TRPOConfig) and merged.model.precision == "auto":
        model = merged.model.model_copy(update={"precision": "fp32"})
        merged = merged.model_copy(update={"model": model})
    if merged.distributed.asks_for_deepspeed:
        require_extra("distributed.engine: deepspeed", "deepspeed")
    offloads = _resolve_offloads(merged, launcher)
    setup = Setup(_choose_engines(merged, processes, offloads), offloads, launcher.deepspeed)
    for line in launcher.left_out:
        logger.warning(line)
    # The run's config.yaml is not tied to this launcher.
    return merged.model_copy(update={"distributed": config.distributed}), setup


def _read_launcher(config: Config, processes: int) -> LauncherSettings:
    add_accelerate(launcher := LauncherSettings(), os.environ)
    named = (config.distributed.deepspeed_config, deepspeed_file_in(os.environ))
    files = [Path(name) for name in named if name]
    if len({file.resolve() for file in files}) > 1:
        source = "Accelerate's deepspeed_config_file"
        raise _conflict(source, files[1], "distributed.deepspeed_config", files[0])
    if files:
        require_extra("distributed.engine: deepspeed", "deepspeed")
        DeepSpeedFile(files[0]).add_to(launcher, processes)
    return launcher


def _apply_setting(config: Config, key: str, setting: LauncherSetting, origin: str) -> Config:
    name, _, field = key.partition(".")
    section = getattr(config, name)
    own = getattr(section, field)
    if own == (tuple(setting.value) if isinstance(setting.value, list) else setting.value):
        return config
    if key not in _OPEN or own not in ("auto", None):
        raise _conflict(setting.source, setting.value, origin if key in _OPEN else key, own)
    try:
        changed = type(section).model_validate(dict(section) | {field: setting.value})
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UsageError(
            f"{setting.source} sets {key} to {setting.value!r:.60}. {reason}."
        ) from None
    return config.model_copy(update={name: changed})


def _conflict(source: str, wished: object, key: str, own: object) -> UsageError:
    return UsageError(
        f"{source} says {wished!s:.80}, but {key} says {own}. Make them agree, or set one to auto."
    )


def _resolve_offloads(config: Config, launcher: LauncherSettings) -> dict[Idle, bool]:
    offloads, by_hand = dict(launcher.offloads), config.memory.offload
    weights = offloads.get("weights")
    if weights and weights.value and config.distributed.zero_stage in (1, 2):
        launcher.leave_out(offloads.pop("weights").source, "only stage 3 can offload weights")
    for part, (source, is_moved) in offloads.items():
        if by_hand != "auto" and is_moved != (part in by_hand):
            raise _conflict(source, "cpu" if is_moved else "none", "memory.offload", by_hand)
    decided = {part: setting.value for part, setting in offloads.items()}
    return decided if by_hand == "auto" else dict.fromkeys(by_hand, True)


def _choose_engines(
    config: Config, processes: int, offloads: dict[Idle, bool]
) -> tuple[EngineKind, ...]:
    distributed = config.distributed
    wanted: tuple[EngineKind, ...] = ("ddp", "fsdp") if processes > 1 else ("none",)
    if distributed.asks_for_deepspeed:
        wanted = _STAGES[distributed.zero_stage]
    elif distributed.engine in ("ddp", "fsdp"):
        wanted = (distributed.engine,)
    reasons = {kind: next(find_obstacles(config, kind, offloads), None) for kind in wanted}
    if all(reasons.values()):
        raise UsageError(" ".join(dict.fromkeys(map(str, reasons.values()))))
    return tuple(kind for kind in wanted if not reasons[kind])


def find_obstacles(config: Config, engine: EngineKind, offloads: dict[Idle, bool]) -> Iterator[str]:
    if isinstance(config.method, TRPOConfig):
        yield from _find_obstacles_to_trpo(config, engine)
    if config.model.quantization and engine in SHARDING:
        yield "model.quantization: quantised weights cannot be sharded. Use ddp, or ZeRO 1 or 2."
    attention = config.model.load_kwargs.get("attn_implementation", "sdpa")
    if attention not in ("sdpa", "eager", None) and engine in SHARDING:
        yield (
            "model.load_kwargs.attn_implementation: a model is checked on the CPU before it is "
            f"sharded, where {attention} does not run. Use sdpa, or ddp."
        )
    if config.optimizer.name == "adamw_8bit" and engine not in ("none", "ddp"):
        yield "optimizer.name: the state of adamw_8bit cannot be sharded. Use adamw, or ddp."
    if config.memory.keep_gathered != "auto" and engine not in SHARDING:
        yield "memory.keep_gathered: only FSDP and ZeRO-3 gather weights."
    forced = [part for part, is_moved in offloads.items() if is_moved]
    is_open = config.memory.offload == "auto"
    choices = Setup(offloads=offloads).offload_choices(engine, ["optimizer"] if is_open else [])
    if not choices:
        reason = offload_obstacle(engine, forced)
        yield f"memory.offload: {reason}."


def _find_obstacles_to_trpo(config: Config, engine: EngineKind) -> Iterator[str]:
    model, why = config.model, "trpo differentiates the backward pass"
    if engine not in ("none", "ddp"):
        yield f"distributed.engine: {why}, which FSDP and DeepSpeed do not allow. Use ddp."
    if model.precision != "fp32" or model.quantization:
        key = "quantization" if model.quantization else "precision"
        yield f"model.{key}: trpo solves a linear system that needs fp32. Leave the key out."
    if (name := model.load_kwargs.get("attn_implementation")) not in ("sdpa", "eager", None):
        yield f"model.load_kwargs.attn_implementation: {why}, which {name} does not allow."
    if config.memory.checkpointing is True:
        yield f"memory.checkpointing: {why}, which needs every activation. Leave the key out."
