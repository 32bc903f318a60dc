"""A DeepSpeed config file. What the config has a key for is compared, and the rest handed on."""

import json
from math import prod
from pathlib import Path
from typing import Any

from onetrunk.config.importers.launchers.settings import LauncherSetting, LauncherSettings
from onetrunk.core.errors import UsageError

_HANDED_ON = (
    *("zero_optimization", "communication_data_type", "prescale_gradients"),
    *("gradient_predivide_factor", "steps_per_print", "wall_clock_breakdown", "comms_logger"),
    *("memory_breakdown", "dump_state"),
)
_ALWAYS_SET = ("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer")
# They change the mathematics, or need an optimizer or a module tree of DeepSpeed's own.
_REFUSED = ("zero_quantized", "zero_hpz", "mics_", "zenflow", "reflow", "cpu_offload")
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_KEYS = {
    "optimizer": {key: f"optimizer.{key}" for key in ("lr", "betas", "eps", "weight_decay")},
    "scheduler": {
        "warmup_max_lr": "optimizer.lr",
        "warmup_num_steps": "optimizer.warmup_steps",
        "total_num_steps": "run.steps",
    },
}


class DeepSpeedFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            settings = json.loads(path.read_text("utf-8-sig"))
        except OSError as error:
            raise UsageError(
                f"Cannot read the DeepSpeed config {path.absolute()}: {error.strerror}."
            ) from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"The DeepSpeed config {path} is not JSON: {error}.") from error
        if not isinstance(settings, dict):
            raise UsageError(f"The DeepSpeed config {path} should hold one JSON object.")
        self._settings: dict[str, Any] = settings

    def add_to(self, launcher: LauncherSettings, processes: int) -> None:
        settings = _drop_auto(self._settings)
        launcher.want("distributed.engine", str(self._path), "deepspeed")
        self._add_batch(launcher, settings, processes)
        if "gradient_clipping" in settings:
            most = settings.pop("gradient_clipping") or None
            launcher.want("optimizer.max_grad_norm", self._source("gradient_clipping"), most)
        for precision in ("fp16", "bf16", "bfloat16"):
            self._add_precision(launcher, precision, self._take(settings, precision))
        for section in _KEYS:
            self._add_optimizer(launcher, section, self._take(settings, section))
        settings["zero_optimization"] = self._add_zero(
            launcher, self._take(settings, "zero_optimization")
        )
        for key, value in settings.items():
            if key in _HANDED_ON:
                launcher.deepspeed[key] = value
            elif key not in _ALWAYS_SET:
                launcher.leave_out(self._source(key), "onetrunk takes only ZeRO from DeepSpeed")

    def _add_batch(
        self, launcher: LauncherSettings, settings: dict[str, Any], processes: int
    ) -> None:
        if "train_batch_size" in settings:
            size = settings.pop("train_batch_size")
            launcher.want("method.batch_size", self._source("train_batch_size"), size)
        keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        factors = {key: settings.pop(key) for key in keys if key in settings}
        for key, factor in factors.items():
            if type(factor) is not int or factor < 1:
                raise UsageError(f'{self._source(key)}: should be a count or "auto".')
            if (key, factor) != ("gradient_accumulation_steps", 1):
                launcher.leave_out_accumulation(self._source(key))
        if len(factors) == len(keys):
            source = self._source(f"{' x '.join(keys)} x {processes} processes")
            launcher.want("method.batch_size", source, prod(factors.values()) * processes)

    def _add_precision(
        self, launcher: LauncherSettings, name: str, section: dict[str, Any]
    ) -> None:
        precision, source = name.replace("bfloat", "bf"), self._source(f"{name}.enabled")
        is_on = section.pop("enabled", None)
        if not isinstance(is_on, bool | None):
            raise UsageError(f'{source}: should be true, false or "auto".')
        if is_on:
            launcher.want("model.precision", source, precision)
        elif is_on is not None:
            launcher.not_precisions.append(LauncherSetting(source, precision))
        if is_on and section:
            listed = ", ".join(f"{name}.{key}" for key in section)
            launcher.leave_out(self._source(listed), "onetrunk scales the loss itself")

    def _add_optimizer(
        self, launcher: LauncherSettings, name: str, section: dict[str, Any]
    ) -> None:
        if "type" in section:
            kind, source = str(section["type"]), self._source(f"{name}.type")
            if name == "scheduler":
                launcher.want("optimizer.schedule", source, _SCHEDULES.get(kind, kind))
            else:
                launcher.want("optimizer.name", source, "adamw" if kind == "Adam" else kind.lower())
        for key, value in self._take(section, "params").items():
            source = self._source(f"{name}.params.{key}")
            if key in _KEYS[name]:
                launcher.want(_KEYS[name][key], source, value)
            else:
                launcher.leave_out(source, "the optimizer section has no such key")

    def _add_zero(self, launcher: LauncherSettings, zero: dict[str, Any]) -> dict[str, Any]:
        def source(key: str) -> str:
            return self._source(f"zero_optimization.{key}")

        launcher.want("distributed.zero_stage", source("stage"), zero.pop("stage", "auto"))
        given = self._settings.get("zero_optimization")
        for part in ("optimizer", "param"):
            key = f"offload_{part}"
            zero[key] = self._take(zero, key)
            if isinstance(given, dict):  # then no such section means no offload
                section = {"device": "auto"} if given.get(key) == "auto" else given.get(key) or {}
                launcher.want_offload(part, source(f"{key}.device"), section.get("device"))
            zero[key].pop("device", None)
            if zero[key].get("ratio", 1) != 1:
                raise UsageError(f"{source(f'{key}.ratio')}: onetrunk offloads all or nothing.")
        for key, value in zero.items():
            if (
                value
                and key.startswith(_REFUSED)
                and (key, value) != ("zero_hpz_partition_size", 1)
            ):
                raise UsageError(f"{source(key)}: onetrunk cannot train with this. Remove it.")
        self._validate_zero(zero)
        return zero

    def _validate_zero(self, zero: dict[str, Any]) -> None:
        """Check the ZeRO section now, since DeepSpeed does so only once the weights are loaded."""
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
        from pydantic import ValidationError

        try:
            DeepSpeedZeroConfig(**zero | {"stage": 3})
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, ("zero_optimization", *fault["loc"])))
            raise UsageError(f"{self._source(key)}: {fault['msg']}.") from None

    def _take(self, settings: dict[str, Any], key: str) -> dict[str, Any]:
        section = settings.pop(key, None)
        if not isinstance(section, dict | None):
            raise UsageError(f"{self._source(key)}: should be a section, but is {section!r:.40}.")
        return section or {}

    def _source(self, key: str) -> str:
        return f"{key} in {self._path.name}"


def _drop_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove each "auto", which DeepSpeed takes for 0 or false, or fails on."""
    return {
        key: _drop_auto(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value != "auto"
    }
