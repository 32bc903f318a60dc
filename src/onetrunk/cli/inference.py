"""What `eval`, `generate` and `export` share: finding a model and its settings, and loading it."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from onetrunk.config.load import load_sections
from onetrunk.config.runs import run_folder_of, sections_of, trains_q_heads
from onetrunk.config.save import holds_placeholder, plain
from onetrunk.config.schema import RunConfig, Settings
from onetrunk.config.trust import require_trust
from onetrunk.core.errors import UsageError, suggest
from onetrunk.data.config import CHAT_KEYS, TextFormat
from onetrunk.data.tokens.text_format import StoredFormat
from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.hardware import default_device, hardware_for
from onetrunk.engine.memory.job import Job
from onetrunk.engine.memory.planner import Planner
from onetrunk.engine.memory.verdict import PlanReport
from onetrunk.engine.policy import Policy
from onetrunk.model.config import ModelConfig
from onetrunk.model.footprint.generator import GeneratorFootprint
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.network.trunk import Roles, has_q_heads
from onetrunk.sampling.config import GenerationConfig
from onetrunk.training.run_folder.rebuild import loading_flags, rebuild, stored_weights

logger = logging.getLogger(__name__)

GENERATING_KEYS = (
    *(f"data.{key}" for key in ("template", "max_prompt_tokens", "truncate", "chat", "date")),
    *(f"data.{key}" for key in CHAT_KEYS),
    *(
        f"model.{key}"
        for key in ("tokenizer", "revision", "load_kwargs", "precision", "quantization")
    ),
    *(
        "generation",
        "evaluation.generation",
        "memory",
        "speed.cuda_graphs",
        "run.seed",
        "environment",
    ),
)
_SAMPLING_KEYS = ("samples", "pass_by", "pass_score")
EVALUATING_KEYS = (
    *GENERATING_KEYS,
    *(
        f"data.{key}"
        for key in ("prepare", "columns", "strip", "encoding", "max_completion_tokens", "cache")
    ),
    *("rewards", "evaluation.metrics", "evaluation.max_rows"),
    *(f"evaluation.{key}" for key in _SAMPLING_KEYS),
    *(
        f"sampler.{key}"
        for key in ("engine", "python", "devices", "flags", "url", "dir", "timeout")
    ),
)


class InferenceSettings(Settings):
    model: ModelConfig
    run: RunConfig = RunConfig()


class Candidate(NamedTuple):
    label: str  # as the user named it
    name: str
    run: dict[str, Any] | None  # the config of the run that made it
    run_folder: Path | None


def to_flags(
    changes: Sequence[str], allowed: Sequence[str], purpose: str = "this command"
) -> list[str]:
    """Turn each allowed `key=value` into a flag.

    `generation` stands for `evaluation.generation`, since those are the settings in use.
    """
    flags = []
    for change in changes:
        key, _, value = change.partition("=")
        if not any(f"{key.replace('-', '_')}.".startswith(f"{known}.") for known in allowed):
            raise UsageError(f"--{key} is not a setting for {purpose}. {suggest(key, allowed)}")
        flags.append(f"--{'evaluation.' * key.startswith('generation')}{key}={value}")
    return flags


def shared_sections(runs: Sequence[dict[str, Any]], data: Any) -> dict[str, Any]:
    """Return the settings that all models share, which are those of the first run."""
    first = runs[0] if runs else {}
    theirs = first.get("data", {})
    # The run's own columns, or else the standard ones.
    columns = {
        name: list(dict.fromkeys([*([given] if isinstance(given, str) else given), name]))
        for name, given in theirs.get("columns", {}).items()
    }
    guided = next((run for run in runs if trains_q_heads(run)), {})
    guidance = {"guidance": _evaluation_generation(guided).guidance}
    sections: dict[str, Any] = {
        "data": {"train": data, "columns": columns, "strip": theirs.get("strip", [])},
        "generation": _evaluation_generation(first).model_copy(update=guidance),
        "run": {"seed": first.get("run", {}).get("seed", 0)},
    }
    sections["data"] |= {key: v for key, v in theirs.items() if key in TextFormat.model_fields}
    if theirs and sections["data"].pop("format_version", 1) == 1:
        sections["data"]["chat"] = False  # such a run sent text prompts as they were
    if (prepare := theirs.get("prepare")) and not holds_placeholder(prepare):
        sections["data"]["prepare"] = prepare
    environment = next((run["environment"] for run in runs if run.get("environment")), None)
    # Without rows, this many episodes are the run's held-out set.
    count = first.get("evaluation", {}).get("max_rows") if data is None else None
    return sections | {"evaluation": {"max_rows": count}, "environment": environment}


def shared_sampling(
    runs: Sequence[dict[str, Any]], changes: Sequence[str], generation: GenerationConfig
) -> dict[str, Any]:
    """Return how many samples a row the first run drew and which passed, as far as that applies."""
    first = runs[0].get("evaluation", {}) if runs else {}
    keys = ["samples"] if generation.temperature else []
    if not (replaces_rewards(changes) or any(c.startswith("evaluation.metrics=") for c in changes)):
        keys += ["pass_by", "pass_score"]
    return {key: first[key] for key in keys if key in first}


def _evaluation_generation(run: dict[str, Any]) -> GenerationConfig:
    sections = {
        "data": {"train": ["-"]},
        "generation": run.get("generation", {}),
        "evaluation": {"generation": run.get("evaluation", {}).get("generation", {})},
    }
    return load_sections(Settings, sections, ()).evaluation_generation


def collect_measures(runs: Sequence[dict[str, Any]]) -> tuple[list[Any], list[Any]]:
    """Return the rewards of the first run that has any, and the metrics of all the runs."""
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


def require_whole_measures(runs: Sequence[dict[str, Any]], changes: Sequence[str]) -> None:
    """Refuse to evaluate without a Python object on which the run's figures depend."""
    prepare = runs[0].get("data", {}).get("prepare") if runs else None
    names_prepare = any(change.startswith("data.prepare") for change in changes)
    if prepare and holds_placeholder(prepare) and not names_prepare:
        raise UsageError(
            "data.prepare: the run got it as a Python object. Name it with --data.prepare "
            "file.py:function, or pass --data.prepare null if these rows need none."
        )
    rewards: list[Any] = next((run["rewards"] for run in runs if run.get("rewards")), [])
    is_lost = [holds_placeholder(entry) for entry in rewards]
    if any(is_lost) and not all(is_lost) and not replaces_rewards(changes):
        raise UsageError(
            f"rewards.{is_lost.index(True)}: the run got it as a Python object, and the sum would "
            "lack it. Name the rewards with --rewards, or pass --rewards [] for none."
        )


def replaces_rewards(changes: Sequence[str]) -> bool:
    return any(re.match(r"rewards(\.0\.(model|function|metric|url))?=", each) for each in changes)


def load_settings(
    candidate: Candidate, shared: dict[str, Any], flags: Sequence[str]
) -> InferenceSettings:
    """Build one model's settings. A model that onetrunk saved keeps its own text format."""
    shared = shared | {"model": {"name": candidate.name}}
    settings = load_sections(InferenceSettings, shared, flags)
    source = ModelSource(settings.model, "MODEL")
    if (stored := StoredFormat.kept_by(source.tokenizer)) is None:
        return settings
    keys = stored.prompting_keys()
    if settings.data.chat_template and stored.chat is not True:  # a flag asks for chats
        keys |= {"chat": "auto", "template": None}
    if source.is_stored_classifier:  # its scores hold only for text as it learned it
        keys["format_version"] = stored.format_version
    return load_sections(InferenceSettings, shared | {"data": shared["data"] | keys}, flags)


@contextmanager
def open_candidates(
    labels: Sequence[str], checkpoint: str | None, flags: Sequence[str]
) -> Iterator[list[Candidate]]:
    """Find each label's model and its run. A checkpoint is rebuilt in a temporary folder."""
    with ExitStack() as temporary:
        found = []
        for label in labels:
            name, run = label, run_folder_of(label)
            if run is not None and run == Path(label).absolute():
                if isinstance(stored := stored_weights(run, checkpoint), Path):
                    name = str(stored)
                else:
                    name = temporary.enter_context(TemporaryDirectory(prefix="onetrunk-"))
                    rebuild(run, stored, Path(name), loading_flags(flags))
            found.append(Candidate(label, name, sections_of(run) if run else None, run))
        if checkpoint is not None and all(one.name == one.label for one in found):
            raise UsageError("--checkpoint chooses among a run folder's models, and none is named.")
        yield found


def require_trusted(candidates: Sequence[Candidate], settings: InferenceSettings) -> None:
    """Refuse the code and servers of the runs' configs that these settings would use."""
    used = {key: getattr(settings, key) for key in ("rewards", "evaluation", "data", "environment")}
    for candidate in candidates:
        if candidate.run and candidate.run_folder:
            require_trust(candidate.run_folder, candidate.run, plain(used))


def policy_job(source: GeneratorSource) -> Job:
    numerics = source.settings.numerics(default_device())
    return Job(GeneratorFootprint(source, None, numerics, has_q_heads(source)))


def check_guidance(generation: GenerationConfig, sources: Sequence[GeneratorSource]) -> None:
    if generation.guidance != 1 and not any(map(has_q_heads, sources)):
        raise UsageError("generation.guidance weighs the Q heads that only ilql's models have.")


def plan_budget(job: Job, settings: InferenceSettings) -> Budget:
    job = replace(job, speed=settings.speed, server=settings.sampler.find_devices(default_device()))
    hardware = hardware_for(settings.memory, default_device())
    return Budget(PlanReport(Planner(job, settings.memory, hardware).best()).required())


def load_policy(source: GeneratorSource, budget: Budget) -> Policy:
    with budget.unsplittable("while loading"):
        roles = Roles(trains=False, q_heads=has_q_heads(source))
        return Policy(source, roles, OptimizerConfig(), budget)
