"""An RL4LMs task file."""

from collections.abc import Mapping
from typing import Any

from onetrunk.config.importers.conversion import Conversion, given
from onetrunk.config.importers.keys import Keys
from onetrunk.config.importers.rl4lms.measures import metrics_of, rewards_of, with_template
from onetrunk.config.importers.rl4lms.online import online_sections
from onetrunk.config.importers.rl4lms.pools import pool_sections
from onetrunk.config.importers.rl4lms.supervised import supervised_sections

_METHODS = {"ppo": "ppo", "nlpo": "nlpo", "a2c": "a2c", "supervised": "sft"}


def convert_rl4lms(sections: Mapping[str, Any]) -> Conversion:
    swept: list[str] = []
    keys = Keys(_first_of_sweep(sections, "", swept))
    for key in swept:
        keys.note(key, "only the first of the sweep's values is used. Set others with flags")
    name = _method_name(keys)
    tokenizer, judging = keys.section("tokenizer"), keys.section("train_evaluation")
    for key in ("padding_side", "pad_token_as_eos_token"):
        tokenizer.needless(key, "padding does not change a result in onetrunk")
    judging.needless("eval_batch_size", "onetrunk splits evaluation to fit the memory")

    own = supervised_sections(keys) if name == "sft" else online_sections(keys, name)
    new_tokens = None if name == "sft" else own["generation"]["max_new_tokens"]
    pool = pool_sections(keys.section("datapool"), new_tokens)
    rewards = [] if name == "sft" else rewards_of(keys.section("reward_fn"))
    metrics, judges = metrics_of(judging.sections("metrics"), rewards)
    model, template = own.pop("model"), pool["data"].get("template")
    metrics = with_template(metrics, template)
    if (tokenizer_name := tokenizer.text("model_name", model["name"])) != model["name"]:
        model["tokenizer"] = tokenizer_name
    return keys.conversion(
        given(
            model=model,
            data=pool["data"] | own.pop("data"),
            method=own.pop("method"),
            generation=own.pop("generation"),
            rewards=with_template(rewards, template) + judges,
            evaluation=given(metrics=metrics, **own.pop("evaluation"), **pool["evaluation"]),
            **own,
        )
    )


def _method_name(keys: Keys) -> str:
    keys.require("alg")
    alg = keys.section("alg")
    alg.require("id")
    if alg.text("id", "").lower() == "trpo":
        alg.refuse("id", "TRPO is not supported. The nearest is ppo, so set alg.id to that")
    keys.require("datapool")
    return alg.choice("id", _METHODS, "")


def _first_of_sweep(value: Any, key: str, swept: list[str]) -> Any:
    """Any value may be written as `{expand: true, values: [...]}`."""
    if not isinstance(value, Mapping):
        return value
    values = value.get("values")
    if key and value.keys() == {"expand", "values"} and isinstance(values, list) and values:
        swept.append(key)
        return _first_of_sweep(values[0], key, swept)
    return {
        name: _first_of_sweep(item, f"{key}.{name}" if key else str(name), swept)
        for name, item in value.items()
    }
