"""The keys and metrics of trlX's sweep files, for a config that is onetrunk's already.

A config of trlX's gets the values before it is converted, and needs no such table.
"""

import math
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from onetrunk.config.keys import types_at
from onetrunk.config.schema import Config
from onetrunk.core.errors import UsageError
from onetrunk.methods.online import OnlineConfig

TRAINING = "train/"  # marks a sweep's metric as a figure of the last step, and not a held-out one

_KEYS = {
    "model.model_path": "model.name",
    "model.num_layers_unfrozen": "model.top_layers",
    "model.peft_config.r": "model.lora.rank",
    "model.peft_config.lora_alpha": "model.lora.alpha",
    "model.peft_config.target_modules": "model.lora.targets",
    "tokenizer.tokenizer_path": "model.tokenizer",
    "optimizer.name": "optimizer.name",
    **{f"optimizer.kwargs.{k}": f"optimizer.{k}" for k in ("lr", "betas", "eps", "weight_decay")},
    "train.batch_size": "method.batch_size",
    "train.seed": "run.seed",
    "method.num_rollouts": "method.rollouts",
    "method.ppo_epochs": "method.update_epochs",
    "method.init_kl_coef": "method.kl.coef",
    "method.target": "method.kl.target",
    "method.gamma": "method.gamma",
    "method.lam": "method.gae_lambda",
    "method.cliprange": "method.ratio_clip",
    "method.cliprange_value": "method.value_clip",
    "method.cliprange_reward": "method.score_clip",
    "method.scale_reward": "method.score_scaling",
    "method.vf_coef": "method.value_coef",
    "method.tau": "method.expectile",
    "method.cql_scale": "method.cql_coef",
    "method.awac_scale": "method.awac_coef",
    "method.beta": "method.awac_beta",
    "method.alpha": "method.target_rate",
    "method.steps_for_target_q_sync": "method.target_sync_every",
    "method.n_generations_per_prompt": "method.samples_per_prompt",
    "method.n_improve_steps": "method.update_epochs",
    "method.start_percentile": "method.first_quantile",
    "method.end_percentile": "method.last_quantile",
    "method.gen_kwargs.beta": "generation.guidance",
    **{
        f"method.gen_kwargs.{name}": f"generation.{name}"
        for name in ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p")
    },
}
_OPTIMIZERS = {"adamw_8bit_bnb": "adamw_8bit"}
_SCALINGS = {"running": "running", "ref": "first_step"}
_VALUES: dict[str, Callable[[Any], Any]] = {
    "model.top_layers": lambda layers: None if layers == -1 else layers,
    "optimizer.name": lambda name: _OPTIMIZERS.get(str(name), name),
    "method.score_clip": lambda limit: limit or None,
    "method.score_scaling": lambda name: _SCALINGS.get(str(name), "none"),
    "generation.top_k": lambda count: count or None,
    "generation.top_p": lambda mass: None if mass == 1 else mass,
}
# These count optimizer steps, of which an online method has several in a step.
_LENGTHS = {
    "train.total_steps": "run.steps",
    "train.eval_interval": "run.eval_every",
    "train.checkpoint_interval": "run.save_every",
}
_EPOCHS = "train.epochs"
KEYS = (*_KEYS, *_LENGTHS, _EPOCHS)

_METRICS = {
    **dict.fromkeys(("reward/mean", "mean_reward"), "reward"),
    **dict.fromkeys(("rollout_scores/mean", "exp_scores/mean"), f"{TRAINING}reward"),
    **dict.fromkeys(("losses/total_loss", "losses/loss", "loss"), f"{TRAINING}loss"),
}


def complete_key(name: str) -> str:
    """Give its section to a key of an early sweep file, which has none."""
    ending = "optimizer.kwargs.lr" if name == "lr_init" else f".{name}"
    return name if "." in name else next((key for key in KEYS if key.endswith(ending)), name)


def is_trlx_key(key: str) -> bool:
    """Tell trlX's keys from those of onetrunk, which a sweep file may have too."""
    return key in KEYS or not types_at(key.split("."))


def own_key(key: str) -> str:
    """Return the key of onetrunk's that a sweep file's key sets."""
    return _KEYS.get(key) or _LENGTHS.get(key, key)


def convert_metric(name: str) -> str:
    if "@" in name:
        raise UsageError(
            "tune_config.metric: a trial is evaluated with one way of decoding. Remove the part "
            "from @ on, and set it in the config."
        )
    return _METRICS.get(name, name.removeprefix("metrics/"))


def convert_values(values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the values by onetrunk's keys, less the lengths, and a note on each that has none."""
    ours = {_KEYS[key]: value for key, value in values.items() if key in _KEYS}
    converted = {key: _VALUES[key](v) if key in _VALUES else v for key, v in ours.items()}
    return converted, [_explain_absence(key) for key in values if key not in KEYS]


def convert_lengths(values: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return the keys of `run`, given the config that has all the other values."""
    method, updates = config.method, 1
    if isinstance(method, OnlineConfig):
        updates = method.update_epochs * math.ceil(method.rollouts / method.batch_size)
    for key in values.keys() & {*_LENGTHS, _EPOCHS}:
        if type(values[key]) not in (int, float) or values[key] < 1:
            raise UsageError(f"{key}: should be at least 1, but is {values[key]!r}.")
    found = {_LENGTHS[key]: math.ceil(values[key] / updates) for key in _LENGTHS if key in values}
    if (epochs := values.get(_EPOCHS)) and isinstance(method, OnlineConfig):  # rounds, in trlX
        found["run.steps"] = min(epochs, found.get("run.steps", epochs))
    elif epochs:
        found["run.epochs"] = epochs
    return found


def _explain_absence(key: str) -> str:
    if key in ("train.save_best", "train.save_optimizer"):
        return f"{key}: left out, as onetrunk always saves that."
    hints = (f" Did you mean {near}?" for near in get_close_matches(key, KEYS, n=1, cutoff=0.85))
    return f"{key}: left out, as a config of onetrunk's has no such setting.{''.join(hints)}"
