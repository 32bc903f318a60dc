"""trlX's `method` section. trlX counts optimizer steps, where onetrunk counts rounds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from onetrunk.config.importers.conversion import Keys, drop_empty

_SCALINGS = {"running": "running", "ref": "first_step"}


class Pace(NamedTuple):
    steps: int
    updates: int = 1  # optimizer steps in each
    epochs: float | None = None
    last: int | None = None  # the step at which the epochs end the run, where that is known

    def interval(self, train: Keys, name: str) -> int | None:
        updates = train.count(name, None)
        if updates is None:
            return None
        steps = max(round(updates / self.updates), 1)
        if steps * self.updates != updates:
            train.note(name, f"rounded to {steps} x {self.updates} optimizer steps")
        return steps


def _convert_ppo(method: Keys, train: Keys, _rows: int | None) -> tuple[dict[str, Any], Pace]:
    method.require("num_rollouts", "ppo_epochs", "init_kl_coef")
    rollouts, epochs = method.count("num_rollouts", 0), method.count("ppo_epochs", 0)
    batch_size = min(train.count("batch_size", 0), rollouts)
    if batch_size < train.count("batch_size", 0):
        train.note("batch_size", f"lowered to num_rollouts, {rollouts}")
    method.needless("chunk_size", "onetrunk splits sampling to fit the memory")
    is_separate = method.count("num_value_layers_unfrozen", 0, least=0) > 0
    if is_separate:
        method.note("num_value_layers_unfrozen", "the critic copies all the layers that train")
    section = drop_empty(
        rollouts=rollouts,
        batch_size=batch_size,
        update_epochs=epochs,
        kl=_convert_kl(method),
        critic="separate" if is_separate else None,
        gamma=method.number("gamma", None),
        gae_lambda=method.number("lam", None),
        ratio_clip=method.number("cliprange", None),
        value_clip=method.number("cliprange_value", None),
        value_coef=method.number("vf_coef", 1.0),
        **_convert_scores(method),
    )
    updates = epochs * math.ceil(rollouts / batch_size)
    return section, _count_rounds(train, train.count("epochs", 0), updates)


def _convert_kl(method: Keys) -> dict[str, Any]:
    coef, target = method.number("init_kl_coef", 0), method.number("target", None)
    if coef == 0:
        method.needless("target", "a penalty that starts at 0 stays there")
    if coef == 0 or target is None:
        method.needless("horizon", "the KL penalty is fixed")
        return {"coef": coef}
    method.lost("horizon", "onetrunk changes the KL penalty by up to 2% a step")
    return {"coef": coef, "target": target}


def _convert_scores(method: Keys) -> dict[str, Any]:
    scaling = _SCALINGS.get(str(method.value("scale_reward")))
    method.needless("ref_mean", "scores are not centred")
    if scaling == "first_step":
        method.lost("ref_std", "scores are scaled by their spread in the first step")
    else:
        method.needless("ref_std", "scale_reward is not ref")
    is_clipped = method.value("cliprange_reward") or "cliprange_reward" not in list(method)
    return {
        "score_clip": method.number("cliprange_reward", 10.0) if is_clipped else None,
        "score_scaling": scaling or "none",
    }


def _count_rounds(train: Keys, rounds: int, updates: int) -> Pace:
    most = train.count("total_steps", 0)
    if most >= rounds * updates:
        train.needless("total_steps", "train.epochs ends the run no later")
        return Pace(rounds, updates)
    steps = math.ceil(most / updates)
    train.needless("epochs", "train.total_steps ends the run sooner")
    if most % updates:
        train.note("total_steps", f"rounded up to {steps} x {updates} optimizer steps")
    return Pace(steps, updates)


def _convert_rft(method: Keys, train: Keys, rows: int | None) -> tuple[dict[str, Any], Pace]:
    group = method.count("n_generations_per_prompt", 32, least=2)
    epochs, batch_size = method.count("n_improve_steps", 4), train.count("batch_size", 0)
    first, last = method.number("start_percentile", 0.7), method.number("end_percentile", 0.95)
    method.note(
        "n_generations_per_prompt",
        f"a step samples for {batch_size} prompts (train.batch_size), not for all, and its "
        "samples are not kept for later steps",
    )
    if epochs == 1:
        method.needless("end_percentile", "a single improvement step uses start_percentile")
    section = drop_empty(
        rollouts=batch_size * group,
        samples_per_prompt=group,
        batch_size=batch_size,
        update_epochs=epochs,
        first_quantile=first,
        last_quantile=last if epochs > 1 else None,
    )
    kept_batches = max(round(group * (1 - (first + last) / 2)), 1)  # in an average epoch
    updates = epochs * kept_batches
    if rows is None:
        train.lost("epochs", "it counts passes over prompts that the file does not have")
        return section, Pace(math.ceil(train.count("total_steps", 0) / updates), updates)
    passes = math.ceil(train.count("epochs", 0) / epochs)
    return section, _count_rounds(train, passes * math.ceil(rows / batch_size), updates)


def _convert_sft(_method: Keys, train: Keys, rows: int | None) -> tuple[dict[str, Any], Pace]:
    steps, epochs = train.count("total_steps", 0), train.count("epochs", 0)
    batch_size = train.count("batch_size", 0)
    last = min(epochs * math.ceil(rows / batch_size), steps) if rows else None
    return {"batch_size": batch_size}, Pace(steps, epochs=epochs, last=last)


def _convert_ilql(method: Keys, train: Keys, rows: int | None) -> tuple[dict[str, Any], Pace]:
    section, pace = _convert_sft(method, train, rows)
    is_loss = not method.switch("two_qs", True)
    method.leave_out("two_qs", "onetrunk always has two Q heads", is_loss)
    rate, every = method.number("alpha", 0.001), method.count("steps_for_target_q_sync", 5)
    if 0 < rate < 1 and (way := 1 - (1 - rate) ** ((pace.last or pace.steps) // every)) < 0.5:
        method.note(
            "alpha",
            f"kept, but the targets that guide decoding then move only {way:.0%} of the way to "
            "Q in the whole run. onetrunk's own method.target_rate is 0.5",
        )
    return section | drop_empty(
        gamma=method.number("gamma", None),
        expectile=method.number("tau", None),
        cql_coef=method.number("cql_scale", None),
        awac_coef=method.number("awac_scale", None),
        awac_beta=method.number("beta", None),
        target_sync_every=every,
        target_rate=rate,
    ), pace


METHODS: dict[str, Callable[[Keys, Keys, int | None], tuple[dict[str, Any], Pace]]] = {
    "ppo": _convert_ppo,
    "ilql": _convert_ilql,
    "sft": _convert_sft,
    "rft": _convert_rft,
}
