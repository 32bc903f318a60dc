"""`onetrunk eval`: several models on the same rows, with the same measures."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onetrunk.cli.inference import settings
from onetrunk.cli.inference.candidates import open_candidates
from onetrunk.cli.inference.loading import budget_for, check_guidance, load_policy, policy_job
from onetrunk.cli.inference.settings import Candidate, Use
from onetrunk.core.errors import UsageError
from onetrunk.data.columns.held_out import spread_over
from onetrunk.data.columns.reading import Purpose, read_rows
from onetrunk.data.columns.table import Rows, references_of
from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.memory.hardware import default_device, release_unused
from onetrunk.engine.memory.job import Job
from onetrunk.engine.reward_model import RewardModelRunner, reward_model_footprint
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.network.reward_model import BackboneSource
from onetrunk.scoring.evaluation.comparison import Comparison, win_rate
from onetrunk.scoring.evaluation.config import is_perplexity
from onetrunk.scoring.evaluation.offline import RewardModelEvaluator
from onetrunk.scoring.evaluation.policies import PolicyEvaluator
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.scoring.evaluation.scorers import EvalScorers
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.rewards.scorer import Scorer
from onetrunk.scoring.rewards.url import check_servers

_PAIR_KEYS = (
    *(key for key in settings.EVALUATING_KEYS if key.startswith(("data.", "model."))),
    *("memory.limit", "memory.host_limit", "memory.micro_batch_tokens", "evaluation.max_rows"),
)


def compare(
    models: Sequence[str], data: Any, checkpoint: str | None, changes: Sequence[str]
) -> Comparison:
    flags = settings.flags_for(changes, settings.EVALUATING_KEYS)
    with open_candidates(models, checkpoint, flags) as found:
        return _compared(found, data, changes, flags)


def _compared(
    found: list[Candidate], data: Any, changes: Sequence[str], flags: Sequence[str]
) -> Comparison:
    """Everything is checked before any weights load. The models then load one at a time."""
    models = [candidate.label for candidate in found]
    runs = [candidate.run for candidate in found if candidate.run]
    shared = settings.shared_sections(runs, data)
    shared["rewards"], shared["evaluation"]["metrics"] = settings.measures_of(runs)
    if any(re.match(r"rewards\.0\.(model|function|metric|url)=", change) for change in changes):
        shared["rewards"] = []  # rather than mix the keys of two kinds of reward
    uses = [settings.settings_for(candidate, shared, flags) for candidate in found]

    judges = [ModelSource(use.model, "MODEL").is_stored_classifier for use in uses]
    if all(judges):
        settings.flags_for(changes, _PAIR_KEYS, "reward models")
        return Comparison(models, list(_of_judges(uses)), None)
    if any(judges):
        raise UsageError(
            f"{models[judges.index(True)]} is a reward model and the others generate. To score "
            "their text with it, pass it as --rewards.0.model."
        )
    evaluations = _of_policies(uses)
    generation = uses[0].evaluation_generation if evaluations[0].samples else None
    return Comparison(models, evaluations, generation)


def _rows(use: Use, purpose: Purpose) -> Rows:
    rows = read_rows("--data", use.data.train, use.data, purpose, held_out=True)
    return spread_over(rows, use.evaluation.max_rows)


def _of_policies(uses: list[Use]) -> list[Evaluation]:
    first, device = uses[0], default_device()
    metrics, generation = first.evaluation.metrics, first.evaluation_generation
    only_reads = not first.rewards and metrics and all(map(is_perplexity, metrics))
    rows = _rows(first, "demonstrations" if only_reads else "prompts")
    references = [references_of(row)[:1] for row in rows]
    if not metrics and not first.rewards:
        names = ("rouge1", "rouge2", "rougeL") if all(references) else ("repetition", "distinct2")
        metrics = [MetricConfig(metric=name) for name in names]
    sources = [GeneratorSource(use.model, "MODEL") for use in uses]
    check_guidance(generation, sources)
    scorer = Scorer(first.rewards, [rows], device) if first.rewards else None
    eval_scorers = EvalScorers(metrics, scorer, rows, device)
    evaluators = [
        PolicyEvaluator(rows, eval_scorers, source, use.data, generation, use.run.seed)
        for source, use in zip(sources, uses, strict=True)
    ]
    precision = first.model.precision
    scorer_footprints = [
        rater for user in eval_scorers.scorer_models for rater in user.scorer_footprints(precision)
    ]
    budgets = [
        budget_for(
            evaluate.added_to(replace(policy_job(source), scorer_footprints=scorer_footprints)), use
        )
        for evaluate, source, use in zip(evaluators, sources, uses, strict=True)
    ]
    check_servers(first.rewards, [rows])
    for user in eval_scorers.scorer_models:
        user.load(max(budgets, key=lambda budget: budget.forecast.peak_bytes), precision)
    evaluations = []
    for evaluate, source, budget in zip(evaluators, sources, budgets, strict=True):
        evaluations.append(evaluate(load_policy(source, budget)))
        release_unused(device)
    if scorer is None or not scorer.judges or not all(references):
        return evaluations

    texts, tokenizer = [text for (text,) in references], sources[0].tokenizer
    ids = [[*tokenizer.encode(t, add_special_tokens=False), tokenizer.eos_token_id] for t in texts]
    rivals = scorer(Samples(list(rows), texts, ids, generation.max_new_tokens, tokenizer)).by_name
    return [_with_win_rate(evaluation, rivals, scorer.judges) for evaluation in evaluations]


def _with_win_rate(
    evaluation: Evaluation, rivals: dict[str, list[float]], weights: dict[str, float]
) -> Evaluation:
    found = evaluation.measurements
    own = {name: found[f"reward/{name}"].per_sample or [] for name in weights}
    ours, theirs = (
        sum(weight * np.array(scores[name]) for name, weight in weights.items())
        for scores in (own, rivals)
    )
    return replace(evaluation, measurements=found | {"win_rate": win_rate(ours, theirs)})


def _of_judges(uses: list[Use]) -> Iterator[Evaluation]:
    rows, device = _rows(uses[0], "pairs"), default_device()
    prepared = []
    for use in uses:
        source = BackboneSource(use.model)
        if source.config.num_labels != 1 and not source.adapter:
            raise UsageError(f"{source.name} has several outputs, so it gives no score to compare.")
        evaluate = RewardModelEvaluator(rows, source, use.data, use.data.cache)
        job = Job(reward_model_footprint(source, None, use.model.numerics(device)))
        prepared.append((evaluate, source, budget_for(evaluate.added_to(job), use)))
    for evaluate, source, budget in prepared:
        yield evaluate(RewardModelRunner(source, OptimizerConfig(), budget))
        release_unused(device)
