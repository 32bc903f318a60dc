"""The work of `onetrunk eval`: several models on the same rows, with the same measures."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from onetrunk.cli.inference import (
    EVALUATING_KEYS,
    Candidate,
    InferenceSettings,
    check_guidance,
    collect_measures,
    load_policy,
    load_settings,
    open_candidates,
    plan_budget,
    policy_job,
    replaces_rewards,
    require_trusted,
    require_whole_measures,
    shared_sampling,
    shared_sections,
    to_flags,
)
from onetrunk.cli.references import NO_REFERENCE, Reference, find_reference, optional_unless
from onetrunk.core.errors import UsageError
from onetrunk.data.columns.held_out import spread_over, without_bad_rows
from onetrunk.data.columns.reading import Purpose, make_blank_rows, read_rows
from onetrunk.data.columns.table import Rows, references_of
from onetrunk.data.config import Mixture
from onetrunk.data.sources.mixtures import gives_labels, list_entries
from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.memory.hardware import default_device, release_unused
from onetrunk.engine.memory.job import Job, ScorerFootprint
from onetrunk.engine.policy import Policy
from onetrunk.engine.reward_model import RewardModelRunner, reward_model_footprint
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.network.reward_model import BackboneSource
from onetrunk.sampling.config import SamplerConfig
from onetrunk.sampling.episodes.environments import Environments
from onetrunk.sampling.vllm.server import Server, check_server, require_servable
from onetrunk.scoring.evaluation.comparison import (
    Comparison,
    check_against_length,
    weighted_win_rate,
)
from onetrunk.scoring.evaluation.config import BLANK_ROWS, is_perplexity
from onetrunk.scoring.evaluation.offline import RewardModelEvaluator
from onetrunk.scoring.evaluation.policies import PolicyEvaluator
from onetrunk.scoring.evaluation.reference import ReferenceEvaluator
from onetrunk.scoring.evaluation.repeats import by_row, repeat
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.scoring.evaluation.scorers import EvalScorers
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.rewards.function import showing_progress
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.rewards.scorer import Scorer
from onetrunk.scoring.rewards.url import check_servers
from onetrunk.training.run_folder.folder import RunFolder
from onetrunk.training.text_format import settle_for_use

logger = logging.getLogger(__name__)

_PAIR_KEYS = (
    *(key for key in EVALUATING_KEYS if key.startswith(("data.", "model."))),
    *("memory.limit", "memory.host_limit", "memory.micro_batch_tokens", "evaluation.max_rows"),
)


def compare(
    models: Sequence[str],
    data: Any,
    checkpoint: str | None,
    changes: Sequence[str],
    reference: str | None = None,
) -> Comparison:
    flags = to_flags(changes, EVALUATING_KEYS)
    with open_candidates(models, checkpoint, flags) as found:
        return _compare_candidates(found, data, changes, flags, reference)


def _compare_candidates(
    found: list[Candidate],
    data: Any,
    changes: Sequence[str],
    flags: Sequence[str],
    reference: str | None,
) -> Comparison:
    """Check everything before any weights load, and then evaluate one model at a time."""
    models = [candidate.label for candidate in found]
    runs = [candidate.run for candidate in found if candidate.run]
    require_whole_measures(runs, changes)
    shared = shared_sections(runs, data)
    has_factory = shared["environment"] or any(c.startswith("environment.factory") for c in changes)
    if data is None and not (has_factory and not any(run["data"].get("train") for run in runs)):
        raise UsageError("Name the rows to evaluate on: onetrunk eval MODEL... --data FILE.")
    shared["rewards"], shared["evaluation"]["metrics"] = collect_measures(runs)
    if replaces_rewards(changes):
        shared["rewards"] = []  # rather than mix the keys of two kinds of reward
    generation = load_settings(found[0], shared, flags).evaluation_generation
    shared["evaluation"] |= shared_sampling(runs, changes, generation)
    all_settings = [load_settings(candidate, shared, flags) for candidate in found]
    first = all_settings[0]
    require_trusted(found, first)

    is_reward = [ModelSource(each.model, "MODEL").is_stored_classifier for each in all_settings]
    if all(is_reward):
        to_flags(changes, _PAIR_KEYS, "reward models")
        if reference is not None:
            raise UsageError(
                "--reference is for models that generate, and these are reward models."
            )
        evaluations = list(_evaluate_reward_models(all_settings))
        for label, doubt in zip(models, map(check_against_length, evaluations), strict=True):
            if doubt:
                logger.warning(f"{label} {doubt}")
        return Comparison(models, evaluations, None)
    if any(is_reward):
        raise UsageError(
            f"{models[is_reward.index(True)]} is a reward model and the others generate. To score "
            "their text with it, pass it as --rewards.0.model."
        )
    sources = (run.get("data", {}).get(key) for run in runs for key in ("train", "eval"))
    folders = (RunFolder(each.run_folder) for each in found if each.run_folder)
    steps = next((len(folder.metrics.records()) for folder in folders), 0) or 1
    with showing_progress(steps, steps):  # one state for all, so that they get the same measure
        return _compare_policies(found, all_settings, any(map(gives_labels, sources)), reference)


def _read_held_out(settings: InferenceSettings, purpose: Purpose, labelled: bool = False) -> Rows:
    if settings.data.train is None:
        return make_blank_rows("--data", settings.evaluation.max_rows or BLANK_ROWS, settings.data)
    source = Mixture(list_entries(settings.data.train)) if labelled else settings.data.train
    rows = read_rows("--data", source, settings.data, purpose, held_out=True)
    return spread_over(rows, settings.evaluation.max_rows)


def _compare_policies(
    found: list[Candidate], all_settings: list[InferenceSettings], labelled: bool, named: str | None
) -> Comparison:
    first, device = all_settings[0], default_device()
    metrics, generation = first.evaluation.metrics, first.evaluation_generation
    only_reads = not first.rewards and metrics and all(map(is_perplexity, metrics))
    purpose: Purpose = "episodes" if first.environment else "prompts"
    rows = _read_held_out(
        first, "demonstrations" if only_reads and not first.environment else purpose, labelled
    )
    if any(each.run and each.run["method"]["name"] == "kto" for each in found):
        rows = without_bad_rows(rows)
    environments = Environments(first.environment, [rows]) if first.environment else None
    earns = bool(environments and environments.give_rewards)
    answers = [references_of(row)[:1] for row in rows]
    if not (metrics or first.rewards or earns):
        names = ("rouge1", "rouge2", "rougeL") if all(answers) else ("repetition", "distinct2")
        metrics = [MetricConfig(metric=name) for name in names]
    sources = [GeneratorSource(settings.model, "MODEL") for settings in all_settings]
    check_guidance(generation, sources)
    is_served = first.sampler.engine == "vllm"
    for source in sources if is_served else ():
        require_servable(source, [generation])
    if is_served and generation.beams > 1:
        raise UsageError("sampler.engine: beam search is the local sampler's. Use local.")
    formats = [
        settle_for_use(settings.data, source, rows)
        for source, settings in zip(sources, all_settings, strict=True)
    ]
    scorer, has_environment = None, environments is not None
    if first.rewards or earns:
        scorer = Scorer(
            first.rewards, [rows], device, first.data, has_environment=has_environment, earns=earns
        )
    eval_scorers = EvalScorers(metrics, scorer, rows, device, has_environment=has_environment)
    evaluators = [
        PolicyEvaluator(
            rows,
            eval_scorers,
            source,
            data,
            generation,
            settings.run.seed,
            environments=environments,
            config=first.evaluation.model_copy(update={"metrics": metrics}),
        )
        for source, data, settings in zip(sources, formats, all_settings, strict=True)
    ]
    contrasts = [
        ReferenceEvaluator(rows, source, data, generation, evaluate.sampling)
        for source, data, evaluate in zip(sources, formats, evaluators, strict=True)
    ]
    precision = first.model.precision
    scorer_footprints = [
        footprint
        for model in eval_scorers.scorer_models
        for footprint in model.scorer_footprints(precision)
    ]
    references = _find_references(named, found, all_settings, sources, contrasts, scorer_footprints)
    budgets = []
    for at, source in enumerate(sources):
        job = replace(policy_job(source), scorer_footprints=scorer_footprints)
        job = contrasts[at].added_to(evaluators[at].added_to(job), at in references)
        budgets.append(plan_budget(job, all_settings[at]))
    check_server(first.sampler)
    check_servers(first.rewards, [rows])
    check_servers(metrics, [rows], "evaluation.metrics")
    for model in eval_scorers.scorer_models:
        model.load(max(budgets, key=lambda budget: budget.forecast.peak_bytes), precision)

    evaluations, labels = [], {}
    for at, (candidate, contrast) in enumerate(zip(found, contrasts, strict=True)):
        policy = load_policy(sources[at], budgets[at])
        evaluation = _evaluate(evaluators[at], policy, first.sampler)
        responses = evaluation.responses if at in references else None
        own, theirs = contrast.read(policy, responses), None
        del policy  # only one model is held at a time
        release_unused(device)
        if reference := references.get(at):
            with optional_unless(named, candidate.label):
                theirs = contrast.read(load_policy(reference.source, reference.budget), responses)
                labels[candidate.label] = reference.label
            release_unused(device)
        evaluations.append(evaluation.with_figures(contrast.measure(own, theirs)))
    if environments:
        environments.close()
    if scorer is not None and scorer.judges and all(answers):
        texts = [text for (text,) in answers]
        rivals = _score_texts(scorer, rows, texts, sources[0], generation.max_new_tokens)
        evaluations = [_add_win_rate(own, rivals, scorer.judges) for own in evaluations]
    models = [candidate.label for candidate in found]
    return Comparison(models, evaluations, generation if evaluations[0].samples else None, labels)


def _find_references(
    named: str | None,
    found: list[Candidate],
    all_settings: list[InferenceSettings],
    sources: list[GeneratorSource],
    contrasts: list[ReferenceEvaluator],
    scorers: list[ScorerFootprint],
) -> dict[int, Reference]:
    """Find the reference of each model that has a use for one, by the model's place."""
    if named not in (None, NO_REFERENCE) and not any(own.needs_reference for own in contrasts):
        raise UsageError(
            "--reference: KL is a mean over sampled responses, and none are sampled. Set "
            "--generation.temperature 1, or give pairs in --data."
        )
    references = {}
    for at, (settings, contrast) in enumerate(zip(all_settings, contrasts, strict=True)):
        if contrast.needs_reference:
            with optional_unless(named, found[at].label):
                if own := find_reference(
                    named, found, at, settings, sources[at], contrast, scorers
                ):
                    references[at] = own
    return references


def _evaluate(evaluate: PolicyEvaluator, policy: Policy, sampler: SamplerConfig) -> Evaluation:
    if sampler.engine == "local":
        return evaluate(policy)
    with closing(Server(sampler, policy)) as server:
        return evaluate(policy, server)


def _score_texts(
    scorer: Scorer, rows: Rows, texts: list[str], source: GeneratorSource, limit: int
) -> dict[str, list[float | None]]:
    tokenizer = source.tokenizer
    ids = [[*tokenizer.encode(t, add_special_tokens=False), tokenizer.eos_token_id] for t in texts]
    return scorer(Samples(list(rows), texts, ids, limit, tokenizer)).by_name


def _add_win_rate(
    evaluation: Evaluation, rivals: dict[str, list[float | None]], weights: dict[str, float]
) -> Evaluation:
    group = evaluation.samples_per_row
    own = {name: [sample[f"reward/{name}"] for sample in evaluation.samples] for name in weights}
    wins = weighted_win_rate(own, {name: repeat(rivals[name], group) for name in weights}, weights)
    return evaluation.with_figures({"win_rate": by_row(wins, group)})


def _evaluate_reward_models(all_settings: list[InferenceSettings]) -> Iterator[Evaluation]:
    rows, device = _read_held_out(all_settings[0], "pairs"), default_device()
    prepared = []
    for settings in all_settings:
        source = BackboneSource(settings.model)
        if source.config.num_labels != 1 and not source.adapter:
            raise UsageError(f"{source.name} has several outputs, so it gives no score to compare.")
        data = settle_for_use(settings.data, source, rows)
        evaluate = RewardModelEvaluator(rows, source, data, data.cache)
        job = Job(reward_model_footprint(source, None, settings.model.numerics(device)))
        prepared.append((evaluate, source, plan_budget(evaluate.added_to(job), settings)))
    for evaluate, source, budget in prepared:
        yield evaluate(RewardModelRunner(source, OptimizerConfig(), budget))
        release_unused(device)
