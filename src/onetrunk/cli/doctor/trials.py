"""The ways of training that are tried, and what to do where one fails."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from threading import Event
from typing import Any

from onetrunk.cli.doctor import machine
from onetrunk.cli.doctor.children import Outcome, run_checks
from onetrunk.cli.doctor.findings import Finding


@dataclass(frozen=True)
class Trial:
    sections: Mapping[str, Mapping[str, Any]]  # of the config
    remedy: str
    extra: str | None = None


def _precision(name: str, remedy: str) -> Trial:
    return Trial({"model": {"precision": name}}, remedy)


def _bitsandbytes(section: str, keys: Mapping[str, Any], way_out: str) -> Trial:
    remedy = f"Install a bitsandbytes that is built for this torch and device, or {way_out}."
    return Trial({section: keys}, remedy, "bitsandbytes")


def _zero(stage: int) -> Trial:
    remedy = (
        "Set distributed.engine to fsdp. Or give DeepSpeed what ds_report says it lacks: on a CPU, "
        "a C++ compiler and ninja on the PATH. If it hangs, delete ~/.cache/torch_extensions."
    )
    return Trial({"distributed": {"zero_stage": stage}}, remedy, "deepspeed")


REINSTALL = "Run pip check, and reinstall the library at fault, best in a new virtual environment."
_STEP = "onetrunk.cli.doctor.step:train"
_NO_GROUP = "Train in one process. On GPUs, a run with NCCL_DEBUG=INFO says more."

PRECISIONS = {
    "fp32": _precision("fp32", f"{REINSTALL} On a GPU, torch has to be built for that GPU."),
    "bf16": _precision("bf16", "Set model.precision to fp16 or fp32."),
    "fp16": _precision("fp16", "Set model.precision to bf16 or fp32."),
    **{
        name: _bitsandbytes("model", {"quantization": name, "lora": {}}, "unset model.quantization")
        for name in ("nf4", "int8")
    },
    "adamw_8bit": _bitsandbytes("optimizer", {"name": "adamw_8bit"}, "set optimizer.name to adamw"),
}
ENGINES = {
    "ddp": Trial({"distributed": {"engine": "ddp"}}, _NO_GROUP),
    "fsdp": Trial(
        {"distributed": {"engine": "fsdp"}}, "Set distributed.engine to ddp or deepspeed."
    ),
    **{f"deepspeed zero{stage}": _zero(stage) for stage in (1, 2, 3)},
}


def run_trials(trials: Mapping[str, Trial], processes: int, stop: Event) -> list[Finding]:
    """Runs the trials. If even fp32 fails it sets `stop`, since the rest would say the same."""
    found = {
        name: Finding(name, f"needs the {trial.extra} extra", "absent")
        for name, trial in trials.items()
        if trial.extra and machine.check_extra(trial.extra).status == "absent"
    }
    possible = [name for name in trials if name not in found]
    for name, outcome in run_checks(_STEP, possible, processes, stop):
        found[name] = _to_finding(name, trials[name], outcome, processes)
        if name == "fp32" and outcome.error:
            stop.set()
    return [found.get(name, Finding(name, "fp32 has to work first", "untried")) for name in trials]


def try_vllm(python: str | None) -> Finding:
    if python is None and not getattr(find_spec("vllm"), "origin", None):  # a folder has none
        return Finding("vllm", "name its environment with --vllm", "absent")
    [(_, outcome)] = run_checks(f"{_STEP}_with_vllm", [python or sys.executable])
    remedy = "Install vLLM in an environment of its own, or set sampler.engine to local."
    return _to_finding("vllm", Trial({}, remedy), outcome, 1)


def _to_finding(name: str, trial: Trial, outcome: Outcome, processes: int) -> Finding:
    if outcome.error is None:
        return Finding(name, outcome.value)
    if outcome.has_started:
        return Finding(name, outcome.error, "failed", trial.remedy)
    remedy = REINSTALL if processes == 1 else _NO_GROUP
    return Finding(name, f"could not start: {outcome.error}", "failed", remedy)
