"""An Accelerate config file, which `accelerate launch` hands on as environment variables."""

from collections.abc import Mapping
from typing import Any

import torch

from onetrunk.config.importers.launchers.settings import LauncherSettings
from onetrunk.core.errors import UsageError

_FULL_SHARDING = ("full_shard", "1", "true", "none")


def deepspeed_file_in(environment: Mapping[str, str]) -> str | None:
    file = environment.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    return None if file.lower() == "none" else file


def add_accelerate(launcher: LauncherSettings, environment: Mapping[str, str]) -> None:
    values = {
        name.removeprefix("ACCELERATE_"): value.lower()
        for name, value in environment.items()
        if name.startswith(("ACCELERATE_", "FSDP_"))
    }
    # It says "no" where the file says nothing, so that is no wish.
    if (precision := values.get("MIXED_PRECISION", "no")) != "no":
        launcher.want("model.precision", _setting("mixed_precision"), precision)
    if values.get("USE_CPU") == "true" and torch.cuda.is_available():
        raise UsageError(f"{_setting('use_cpu')}: hide the GPUs with CUDA_VISIBLE_DEVICES=''.")
    if values.get("DYNAMO_BACKEND", "no") != "no":
        launcher.leave_out(_setting("dynamo_backend"), "the model is not compiled")
    if values.get("GRADIENT_ACCUMULATION_STEPS", "1") not in ("1", "auto", "none"):
        launcher.leave_out_accumulation(_setting("gradient_accumulation_steps"))
    if values.get("USE_DEEPSPEED") == "true":
        _add_deepspeed(launcher, values)
    if values.get("USE_FSDP") == "true":
        _add_fsdp(launcher, values)
    for other in ("MEGATRON_LM", "PARALLELISM_CONFIG"):
        if values.get(f"USE_{other}") == "true":
            raise UsageError(f"{_setting(other.lower())}: the engines are DDP, FSDP and DeepSpeed.")


def _add_deepspeed(launcher: LauncherSettings, values: Mapping[str, str]) -> None:
    launcher.want("distributed.engine", _setting("distributed_type"), "deepspeed")
    if stage := values.get("DEEPSPEED_ZERO_STAGE"):
        launcher.want("distributed.zero_stage", _setting("zero_stage"), _parse_number(stage))
    if (clipping := values.get("GRADIENT_CLIPPING", "none")) != "none":
        most = _parse_number(clipping) or None
        launcher.want("optimizer.max_grad_norm", _setting("gradient_clipping"), most)
    for part in ("optimizer", "param"):
        if device := values.get(f"DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE"):
            launcher.want_offload(part, _setting(f"offload_{part}_device"), device)
    if values.get("DEEPSPEED_ZERO3_SAVE_16BIT_MODEL") == "true":
        launcher.leave_out(_setting("zero3_save_16bit_model"), "trained weights are saved in fp32")


def _add_fsdp(launcher: LauncherSettings, values: Mapping[str, str]) -> None:
    launcher.want("distributed.engine", _setting("distributed_type"), "fsdp")
    device = "cpu" if values.get("FSDP_OFFLOAD_PARAMS") == "true" else "none"
    for part in ("optimizer", "param"):
        launcher.want_offload(part, _setting("fsdp_offload_params"), device)
    if values.get("FSDP_ACTIVATION_CHECKPOINTING") == "true":
        launcher.want("memory.checkpointing", _setting("fsdp_activation_checkpointing"), True)
    for name in ("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD"):
        if values.get(name, "none") not in _FULL_SHARDING:
            launcher.leave_out(_setting(name.lower()), "FSDP2 shards each block over all processes")


def _setting(name: str) -> str:
    return f"Accelerate's {name}"


def _parse_number(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text
