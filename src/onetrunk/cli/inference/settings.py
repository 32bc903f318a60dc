"""The settings for using a model: those of the run that made it, changed by flags."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from onetrunk.config.load import load_sections
from onetrunk.config.runs import trains_q_heads
from onetrunk.config.save import holds_placeholder
from onetrunk.config.schema import RunConfig, Settings
from onetrunk.core.errors import UsageError, suggest
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.text_format import StoredFormat
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.source import ModelSource
from onetrunk.sampling.config import GenerationConfig

logger = logging.getLogger(__name__)

GENERATING_KEYS = (
    *(f"data.{key}" for key in ("template", "max_prompt_tokens", "truncate")),
    *(
        f"model.{key}"
        for key in ("tokenizer", "revision", "load_kwargs", "precision", "quantization")
    ),
    *("generation", "evaluation.generation", "memory", "speed.cuda_graphs", "run.seed"),
)
EVALUATING_KEYS = (
    *GENERATING_KEYS,
    *(f"data.{key}" for key in ("prepare", "columns", "strip", "max_completion_tokens", "cache")),
    *("rewards", "evaluation.metrics", "evaluation.max_rows"),
)


class Use(Settings):
    model: ModelConfig
    run: RunConfig = RunConfig()


class Candidate(NamedTuple):
    label: str  # as the user named it
    name: str
    run: dict[str, Any] | None  # the config of the run that made it


def flags_for(
    changes: Sequence[str], allowed: Sequence[str], use: str = "this command"
) -> list[str]:
    """`key=value` as flags. Either name for the generation settings changes the ones in use."""
    flags = []
    for change in changes:
        key, _, value = change.partition("=")
        if not any(f"{key.replace('-', '_')}.".startswith(f"{known}.") for known in allowed):
            raise UsageError(f"--{key} is not a setting for {use}. {suggest(key, allowed)}")
        flags.append(f"--{'evaluation.' * key.startswith('generation')}{key}={value}")
    return flags


def shared_sections(runs: Sequence[dict[str, Any]], data: Any) -> dict[str, Any]:
    """What every model gets alike. One without a run is prompted like the first that has one."""
    first = runs[0] if runs else {}
    theirs = first.get("data", {})
    # The run's own columns, or else the standard ones.
    columns = {
        name: list(dict.fromkeys([*([given] if isinstance(given, str) else given), name]))
        for name, given in theirs.get("columns", {}).items()
    }
    guided = next((run for run in runs if trains_q_heads(run)), {})
    guidance = {"guidance": _generation_of(guided).guidance}
    sections: dict[str, Any] = {
        "data": {"train": data, "columns": columns, "strip": theirs.get("strip", [])},
        "generation": _generation_of(first).model_copy(update=guidance),
        "run": {"seed": first.get("run", {}).get("seed", 0)},
    }
    sections["data"] |= {key: v for key, v in theirs.items() if key in TextFormat.model_fields}
    if (prepare := theirs.get("prepare")) and holds_placeholder(prepare):
        logger.warning("data.prepare, which the run got as a Python object, is left out.")
    else:
        sections["data"]["prepare"] = prepare
    return sections | {"evaluation": {}}


def _generation_of(run: dict[str, Any]) -> GenerationConfig:
    """As in its evaluation."""
    sections = {
        "data": {"train": ["-"]},
        "generation": run.get("generation", {}),
        "evaluation": {"generation": run.get("evaluation", {}).get("generation", {})},
    }
    return load_sections(Settings, sections, ()).evaluation_generation


def measures_of(runs: Sequence[dict[str, Any]]) -> tuple[list[Any], list[Any]]:
    """The rewards of the first run that has any, and the metrics of them all."""
    rewards: list[Any] = next((run["rewards"] for run in runs if run.get("rewards")), [])
    metrics: list[Any] = []
    for run in runs:
        metrics += [m for m in run.get("evaluation", {}).get("metrics", []) if m not in metrics]
    if any(map(holds_placeholder, rewards + metrics)):
        logger.warning("A reward or metric that a run got as a Python object is left out.")
    return (
        [entry for entry in rewards if not holds_placeholder(entry)],
        [entry for entry in metrics if not holds_placeholder(entry)],
    )


def settings_for(candidate: Candidate, shared: dict[str, Any], flags: Sequence[str]) -> Use:
    """A model that onetrunk saved has its texts written as in its own training."""
    shared = shared | {"model": {"name": candidate.name}}
    use = load_sections(Use, shared, flags)
    stored = StoredFormat.kept_by(ModelSource(use.model, "MODEL").tokenizer)
    if stored is None:
        return use
    return load_sections(Use, shared | {"data": shared["data"] | stored.format_keys()}, flags)
