"""trlX's `optimizer` and `scheduler` sections, whose keywords and defaults are torch's."""

import math
from collections.abc import Callable
from typing import Any

from onetrunk.config.importers.conversion import Keys
from onetrunk.config.importers.trlx.methods import Pace

# The share of the learning rate that is left, by the share of the run that is done.
_Curve = Callable[[float], float]

_NAMES = {
    "adam": "adamw",
    "adamw": "adamw",
    "adam_8bit_bnb": "adamw_8bit",
    "adamw_8bit_bnb": "adamw_8bit",
}
_SCHEDULES: dict[str, _Curve] = {
    "constant": lambda _: 1,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: max(1 - done, 0),
}
_UNNOTICEABLE = 1e-3


def convert_optimizer(keys: Keys, pace: Pace, has_heads: bool) -> dict[str, Any]:
    optimizer = keys.section("optimizer")
    kwargs = optimizer.section("kwargs")
    name = optimizer.choice("name", _NAMES, "adamw")
    is_decoupled = optimizer.text("name", "adamw").lower().startswith("adamw")
    lr, decay = kwargs.number("lr", 1e-3), kwargs.number("weight_decay", 0.01 * is_decoupled)
    if decay and not is_decoupled:
        optimizer.note("name", "became AdamW, whose weight decay is not part of the gradient")
    schedule = _convert_schedule(keys.section("scheduler"), lr, pace)
    if schedule["schedule"] != "constant" and pace.epochs and pace.last is None:
        keys.section("train").note(
            "epochs",
            "if it ends the run before total_steps, the schedule falls to 0 that much sooner",
        )
    betas = kwargs.value("betas", (0.9, 0.999))
    return {
        "name": name,
        "lr": lr,
        **({"value_head_lr_scale": 1} if has_heads else {}),
        "betas": list(betas) if isinstance(betas, tuple) else betas,
        "eps": kwargs.number("eps", 1e-8),
        "weight_decay": decay,
        "max_grad_norm": None,
        **schedule,
    }


def _convert_schedule(scheduler: Keys, lr: float, pace: Pace) -> dict[str, Any]:
    if "name" not in scheduler:
        return {"schedule": "constant"}
    kwargs, updates = scheduler.section("kwargs"), (pace.last or pace.steps) * pace.updates
    if scheduler.choice("name", {"cosine_annealing": True, "linear": False}, ""):
        span = kwargs.count("T_max", updates)
        start, end = 1.0, kwargs.number("eta_min", 0) / lr if lr else 1.0
        fall = _SCHEDULES["cosine"]
    else:
        span = kwargs.count("total_iters", 5)
        start, end = kwargs.number("start_factor", 1 / 3), kwargs.number("end_factor", 1)
        if start < end:
            steps = max(round(span / pace.updates), 1)
            kwargs.note("start_factor", f"the rate rises from 0 to lr, over {steps} steps")
            return {"schedule": "constant", "warmup_steps": steps}
        fall = _SCHEDULES["linear"]

    if start == end == 1:
        for name in kwargs:
            kwargs.needless(name, "the learning rate is constant")
    return {
        "schedule": _fit_schedule(
            scheduler, lambda done: end + (start - end) * fall(done * updates / span)
        )
    }


def _fit_schedule(scheduler: Keys, curve: _Curve) -> str:
    """Return the nearest of onetrunk's schedules, which all span the run and end at 0."""
    points = [at / 20 for at in range(21)]
    gaps = {
        name: math.dist([curve(at) for at in points], [ours(at) for at in points])
        for name, ours in _SCHEDULES.items()
    }
    nearest = min(gaps, key=gaps.__getitem__)
    if gaps[nearest] > _UNNOTICEABLE:
        names = ", ".join(map(str, scheduler.section("kwargs")))
        scheduler.note(
            "kwargs",
            f"with {names or 'the defaults'}, the rate ends at {curve(1):.0%} of lr. The nearest "
            f"schedule is {nearest}, which ends at {_SCHEDULES[nearest](1):.0%}",
        )
    return nearest
