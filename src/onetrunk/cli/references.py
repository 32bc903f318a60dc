"""The models from which `onetrunk eval` measures KL and preferences."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onetrunk.cli.inference import Candidate, InferenceSettings, plan_budget, policy_job
from onetrunk.config.save import holds_placeholder
from onetrunk.core.errors import UsageError
from onetrunk.core.files import shorten
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import ScorerFootprint
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.scoring.evaluation.reference import ReferenceEvaluator

logger = logging.getLogger(__name__)

NO_REFERENCE = "none"

# These do not make it another model. A run's others are not taken over, since some run code.
_HARMLESS = {"trust_remote_code", "attn_implementation", "cache_dir", "local_files_only"}


class Reference(NamedTuple):
    label: str
    source: GeneratorSource
    budget: Budget


def find_reference(
    named: str | None,
    candidates: Sequence[Candidate],
    index: int,
    settings: InferenceSettings,
    policy: GeneratorSource,
    evaluator: ReferenceEvaluator,
    scorers: Sequence[ScorerFootprint],
) -> Reference | None:
    """Find and plan for a model's reference: the named one, its run's start, or the first model."""
    candidate = candidates[index]
    if named == NO_REFERENCE or not (named or candidate.run or index):
        return None
    keys: dict[str, Any] = {"name": named, "revision": None, "tokenizer": None}
    if named is None and candidate.run:
        keys = _find_start(candidate.run["model"], settings)
    elif named is None:
        keys = {"name": candidates[0].name}
    source = GeneratorSource(settings.model.model_copy(update=keys), "--reference")
    is_same_kind = source.config.is_encoder_decoder == policy.config.is_encoder_decoder
    has_same_tokens = source.tokenizer.get_vocab() == policy.tokenizer.get_vocab()
    if source.is_stored_classifier or not (is_same_kind and has_same_tokens):
        raise UsageError(
            f"--reference: {keys['name']} cannot read the tokens of {candidate.label}, since it is "
            "another kind of model or has another vocabulary."
        )
    label = keys["name"] if named or candidate.run else candidates[0].label
    label = str(shorten(Path(label))) if Path(label).is_absolute() else label
    job = replace(policy_job(source), scorer_footprints=scorers)  # which stay loaded
    return Reference(label, source, plan_budget(evaluator.added_to(job), settings))


def _find_start(model: dict[str, Any], settings: InferenceSettings) -> dict[str, Any]:
    keys = {key: model.get(key) for key in ("name", "revision", "tokenizer")}
    if model.get("random_init") or holds_placeholder(keys):
        raise UsageError("the model that its run began with is not stored.")
    if keys_lost := set(model.get("load_kwargs", {})) - _HARMLESS - set(settings.model.load_kwargs):
        raise UsageError(f"its run loaded its first model with load_kwargs.{min(keys_lost)}.")
    return keys


@contextmanager
def optional_unless(named: str | None, label: str) -> Iterator[None]:
    """Go on without a reference that nobody named, since the other figures do not need it."""
    try:
        yield
    except UsageError as error:
        if named:
            raise
        reason = str(error).removeprefix("--reference: ")
        logger.warning(f"{label} has no reference, so no KL: {reason} Name one with --reference.")
