"""Every check, in the order in which they run. What matters least comes last."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch

from benchmarks.gpu.checks import attention, engines, memory, numerics, offload, speed, workloads
from benchmarks.gpu.models import SHAPES, TINY
from benchmarks.gpu.records import Check, Lane

_WORKLOAD_SECONDS = {"tiny": 2, "0.2B": 6, "1B": 10, "7B": 18}


def scheduled(tiny: bool, chosen: list[str]) -> list[Lane]:
    """The last lane times things or fills the device, so it runs alone, after all the others."""
    lanes = [_one_device(), _engines(1), _engines(2), _timed(tiny)]
    for start in chosen:
        if not any(_is_under(check, [start]) for lane in lanes for check in lane.checks):
            raise LookupError(f"there is no check {start!r}")
    return [
        replace(lane, checks=[c for c in lane.checks if not chosen or _is_under(c, chosen)])
        for lane in lanes
    ]


def _is_under(check: Check, starts: list[str]) -> bool:
    return any(f"{check.name}/".startswith(f"{start}/") for start in starts)


def _missing(library: str) -> str | None:
    return None if find_spec(library) else f"{library} is not installed"


def _one_device() -> Lane:
    checks = [
        Check(f"placement/{family}", partial(numerics.placement, family), 8)
        for family in ("llama", "t5")
    ]
    checks += [
        Check(f"precision/{precision}/{family}", partial(numerics.mixed, precision, family), 5)
        for precision, family in (("bf16", "llama"), ("fp16", "llama"), ("bf16", "t5"))
    ]
    checks += [
        Check(f"offload/{name}", partial(offload.changes_nothing, TINY, name), 8, obstacle)
        for name, obstacle in (("adamw", None), ("adamw_8bit", _missing("bitsandbytes")))
    ]
    return Lane(checks)


def _engines(count: int) -> Lane:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else count
    too_few = f"it needs {count} GPUs, and there is {gpus}" if gpus < count else None
    checks = [
        Check(
            f"engine/{count}/{name}/{precision}",
            partial(engines.trains, name, precision, count),
            6,
            too_few or (_missing("deepspeed") if name.startswith("zero") else None),
        )
        for name, precision in product(engines.ENGINES, ("bf16", "fp16"))
    ]
    return Lane(checks, count)


def _timed(tiny: bool) -> Lane:
    shapes = {"tiny": TINY} if tiny else SHAPES
    least, middle = (TINY, TINY) if tiny else (SHAPES["0.2B"], SHAPES["1B"])
    no_gpu = None if torch.cuda.is_available() else "it needs a GPU"
    checks = [
        Check(f"cuda_graphs/{p}", partial(speed.same, "cuda_graphs", p, least), 10, no_gpu)
        for p in ("fp32", "bf16")
    ]
    checks += [
        Check(f"shared_cache/{p}", partial(speed.shared, p, least), 5) for p in ("fp32", "bf16")
    ]
    checks += [
        Check("recovery", memory.recovery, 6),
        Check("planner/full", partial(memory.accuracy, "long", least, False), 6),
        Check("planner/lora", partial(memory.accuracy, "group", middle, True), 10),
        Check("planner/limit", partial(memory.under_a_limit, "long", least), 10),
        Check("offload/large", partial(offload.changes_nothing, least, "adamw"), 20, no_gpu),
        Check("cudnn_attention", partial(attention.compare, least), 40),
    ]
    timings = [
        Check(
            f"workload/{name}/{size}",
            partial(workloads.timed, name, shape),
            _WORKLOAD_SECONDS[size] * (2 if name == "nlpo-base" else 1),
        )
        for name, (size, shape) in product(workloads.WORKLOADS, shapes.items())
    ]
    # Compiling may take minutes, so two workloads are timed at every size before it.
    compiling = Check("compile", partial(speed.same, "compile", "fp32", least), 40, no_gpu)
    timings.insert(2 * len(shapes), compiling)
    return Lane(checks + timings)
