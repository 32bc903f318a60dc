"""An RL4LMs task file."""

from collections.abc import Mapping
from typing import Any

from onetrunk.config.importers.conversion import Conversion, Keys, drop_empty
from onetrunk.config.importers.rl4lms.measures import add_template, convert_metrics, convert_rewards
from onetrunk.config.importers.rl4lms.online import convert_online
from onetrunk.config.importers.rl4lms.pools import convert_pool
from onetrunk.config.importers.rl4lms.supervised import convert_supervised

_METHODS = {"ppo": "ppo", "nlpo": "nlpo", "a2c": "a2c", "trpo": "trpo", "supervised": "sft"}


def convert_rl4lms(sections: Mapping[str, Any]) -> Conversion:
    swept: list[str] = []
    keys = Keys(_collapse_sweeps(sections, "", swept))
    for key in swept:
        keys.note(key, "only the first of the sweep's values is used. Set others with flags")
    name = _read_method_name(keys)
    tokenizer, judging = keys.section("tokenizer"), keys.section("train_evaluation")
    for key in ("padding_side", "pad_token_as_eos_token"):
        tokenizer.needless(key, "padding does not change a result in onetrunk")
    judging.needless("eval_batch_size", "onetrunk splits evaluation to fit the memory")

    own = convert_supervised(keys) if name == "sft" else convert_online(keys, name)
    new_tokens = None if name == "sft" else own["generation"]["max_new_tokens"]
    pool = convert_pool(keys.section("datapool"), new_tokens)
    rewards = [] if name == "sft" else convert_rewards(keys.section("reward_fn"))
    metrics, judges = convert_metrics(judging.sections("metrics"), rewards)
    model, template = own.pop("model"), pool["data"].get("template")
    metrics = add_template(metrics, template)
    if (tokenizer_name := tokenizer.text("model_name", model["name"])) != model["name"]:
        model["tokenizer"] = tokenizer_name
    return keys.conversion(
        drop_empty(
            model=model,
            data=pool["data"] | own.pop("data") | ({} if template else {"chat": False}),
            method=own.pop("method"),
            generation=own.pop("generation"),
            rewards=add_template(rewards, template) + judges,
            evaluation=drop_empty(metrics=metrics, **own.pop("evaluation"), **pool["evaluation"]),
            **own,
        )
    )


def _read_method_name(keys: Keys) -> str:
    keys.require("alg")
    alg = keys.section("alg")
    alg.require("id")
    keys.require("datapool")
    return alg.choice("id", _METHODS, "")


def _collapse_sweeps(value: Any, key: str, swept: list[str]) -> Any:
    """Replace each `{expand: true, values: [...]}` by its first value, and list it in `swept`."""
    if not isinstance(value, Mapping):
        return value
    values = value.get("values")
    if key and value.keys() == {"expand", "values"} and isinstance(values, list) and values:
        swept.append(key)
        return _collapse_sweeps(values[0], key, swept)
    return {
        name: _collapse_sweeps(item, f"{key}.{name}" if key else str(name), swept)
        for name, item in value.items()
    }
