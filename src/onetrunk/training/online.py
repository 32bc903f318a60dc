"""Learning from the policy's own samples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from statistics import fmean
from typing import Any, NamedTuple

import torch

from onetrunk.config.schema import Config
from onetrunk.core.errors import UsageError
from onetrunk.core.ops.advantages import comparable, masked, masked_mean, onto_mask, sequence_kl
from onetrunk.core.ops.randomness import Stream, seeded_globals, sequence_keys
from onetrunk.core.types import Metrics, Prompt, Rollouts, Scores, Sequences, Text
from onetrunk.data.columns.names import Purpose
from onetrunk.data.columns.reading import read_rows
from onetrunk.data.columns.table import Rows
from onetrunk.data.order import epoch_order, prompts_for_step, redrawn_prompts
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.engine import ranks
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import Job, Sampling, Texts
from onetrunk.engine.policy import Policy
from onetrunk.engine.ranks.tokens import tokenise_once, tokenise_prompts
from onetrunk.engine.teacher import Teacher
from onetrunk.methods.actor_critic import ActorCriticConfig
from onetrunk.methods.distill import DistillConfig
from onetrunk.methods.online import Experience, OnlineConfig
from onetrunk.methods.trpo import TRPO
from onetrunk.model.config import CriticKind, ModelConfig
from onetrunk.model.footprint.generator import GeneratorFootprint
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.network.critic import RewardCritic
from onetrunk.model.network.trunk import Roles
from onetrunk.sampling.choice import make_sampler, start_generating
from onetrunk.sampling.episodes.environments import Environments
from onetrunk.sampling.episodes.runner import (
    list_transcripts,
    make_runner,
    release,
    summarise_episodes,
)
from onetrunk.sampling.local import check_stop_ids, describe_sampling
from onetrunk.sampling.rollouts import build_rollouts, interleave, select_rows
from onetrunk.sampling.vllm.server import Server, require_servable
from onetrunk.scoring.evaluation.policies import PolicyEvaluator
from onetrunk.scoring.evaluation.result import Best, Evaluation, Sample
from onetrunk.scoring.evaluation.scorers import LENGTHS, EvalScorers
from onetrunk.scoring.metrics.measurement import Measurement
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.rewards.scorer import Scorer, summarise_scores
from onetrunk.training.base import StepResult, Training
from onetrunk.training.descent import GradientDescent
from onetrunk.training.health import Health
from onetrunk.training.trust_region import TrustRegion
from onetrunk.training.update import PolicyUpdater, UpdateRule

_DEFAULT_STEPS = 100
_SAMPLES_A_STEP = 4


class ScoredRollouts(NamedTuple):
    rollouts: Rollouts
    scores: Scores


class OnlineTraining(Training):
    runner: Policy

    def __init__(self, config: Config, method: OnlineConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._method = method
        self._algorithm = method.build()
        self._health = Health(method, config.generation)
        self.steps = config.run.steps or _DEFAULT_STEPS

        self._source = source = GeneratorSource(config.model)
        self._server: Server | None = None
        if config.sampler.engine == "vllm":
            require_servable(source, [config.generation, config.evaluation_generation])
            _require_room_to_overlap(config, device)
        self._purpose: Purpose = "episodes" if config.environment else "prompts"
        self._rows, held_out = self._read_data(source, self._purpose)
        datasets = [self._rows] if held_out is None else [self._rows, held_out]
        data, generation = self.config.data, config.generation
        check_stop_ids("generation", generation, source)
        mask = method.token_mask
        self._mask = mask = mask if mask and mask.excludes_any(source.vocabulary) else None
        self._critic = _get_critic(method, source)
        self._teacher = None
        if isinstance(method, DistillConfig):
            self._teacher = Teacher(method.teacher, source, device)
            self._teacher.compare_ends(source, generation.stop_ids)
        self._resampled: tuple[ScoredRollouts, Metrics] | None = None  # scored already
        self._ahead: dict[int, Callable[[], Rollouts]] = {}  # by step, under staleness
        environments = Environments(config.environment, datasets) if config.environment else None
        self._episodes = make_runner(environments, data, source, generation.max_new_tokens)
        self._encoder = self._episodes or PromptEncoder(data, source, generation.max_new_tokens)
        self._prompts = tokenise_once(self._rows, self._encoder, data.cache)
        for reader in (self._critic, self._teacher):
            if isinstance(reader, RewardCritic | Teacher):
                _require_context(reader, self._describe_rollouts())

        scorer = self._build_scorer(datasets[not method.learns_from_rewards :], environments)
        self._scorer = scorer if method.learns_from_rewards else None
        self._scorer_models = [*scorer.scorer_models] if scorer else []
        if held_out is not None:
            eval_scorers = EvalScorers(config.evaluation.metrics, scorer, held_out, device)
            self._evaluator = PolicyEvaluator(
                held_out,
                eval_scorers,
                source,
                data,
                config.evaluation_generation,
                config.run.seed,
                mask=mask if mask and mask.in_evaluation else None,
                environments=environments,
                probe=self._measure_teacher_kl if self._teacher else None,
                config=config.evaluation,
            )
            figures = eval_scorers.figures
            if self._teacher and (responses := self._evaluator.sampling):
                _require_context(self._teacher, responses)
                figures = [*eval_scorers.scores, *eval_scorers.perplexities, "teacher_kl", *LENGTHS]
            self.best = Best(config.evaluation, figures)
            self._scorer_models = [*eval_scorers.scorer_models]
        if self._teacher:
            self._scorer_models.append(self._teacher)

    def _build_scorer(
        self, datasets: list[Rows], environments: Environments | None
    ) -> Scorer | None:
        config, earns = self.config, bool(environments and environments.give_rewards)
        if not (datasets and (config.rewards or earns)):
            if not self._method.learns_from_rewards:
                return None
            raise UsageError("rewards: the environment has no `get_reward`, so one is needed here.")
        scorer = Scorer(
            config.rewards,
            datasets,
            self.device,
            config.data,
            has_environment=bool(environments),
            earns=earns,
        )
        scorer.require_room(config.generation.max_new_tokens)
        if environments and scorer.reads_environments:
            environments.are_read = True
        return scorer

    def _evaluation_keys(self) -> list[str]:
        only_evaluates = not self._method.learns_from_rewards
        return [*super()._evaluation_keys(), *["rewards"] * only_evaluates]

    def _describe_rollouts(self) -> Sampling:
        method, vocabulary = self._method, self._source.vocabulary
        rollouts = describe_sampling(
            method.rollouts,
            self._prompts.extent,
            self.config.generation,
            self._mask,
            vocabulary,
            method.samples_per_prompt,
        )
        return self._episodes.describe(rollouts) if self._episodes else rollouts

    def _job(self, model: ModelConfig) -> Job:
        method, source, numerics = self._method, self._source, model.numerics(self.device)
        policy = GeneratorFootprint(source, model, numerics)
        critic = policy if self._critic == "separate" else None
        if isinstance(self._critic, RewardCritic):
            critic = GeneratorFootprint(self._critic.source, model, numerics)
        rollouts = self._describe_rollouts()
        if method.redraws:  # the old groups' allowed sets, the new ones', and their join
            rollouts = rollouts._replace(set_bytes=3 * rollouts.set_bytes)
        samples, reads = min(method.samples_per_prompt, method.batch_size), self._algorithm.reads
        job = Job(
            policy,
            Texts(method.batch_size, rollouts.texts.extent, samples=samples),
            rollouts,
            reference=policy.reference if self._algorithm.needs_reference else None,
            mask_policy=policy.weights.snapshot if self._mask else 0,
            critic=critic,
            head_extras=reads.entropy + (reads.unrestricted and rollouts.set_bytes > 0),
            reads_teacher_logits=self._algorithm.needs_teacher == "logits",
            is_second_order=isinstance(self._algorithm, TRPO),
        )
        return job if self.best is None else self._evaluator.added_to(job)

    def _load(self, budget: Budget) -> None:
        config, method = self.config, self._method
        roles = Roles(
            reference=self._algorithm.needs_reference,
            mask_policy=self._mask is not None,
            critic=self._critic,
            optimizes_policy=not budget.job.is_second_order,
        )
        self.runner = Policy(self._source, roles, config.optimizer, budget)
        if config.sampler.engine == "vllm":
            self._server = Server(config.sampler, self.runner)
        self.sampler = make_sampler(
            self.runner, config.generation, self._server, self._mask, budget.job.rollouts
        )
        algorithm, generation = self._algorithm, config.generation
        rule: UpdateRule = (
            TrustRegion(self.runner, algorithm, generation.temperature)
            if isinstance(algorithm, TRPO)
            else GradientDescent(self.runner, algorithm, generation)
        )
        self._updater = PolicyUpdater(
            self.runner, algorithm, rule, generation, config.sampler, method.batch_size
        )

    def close(self) -> None:
        self._ahead.clear()
        if self._server is not None:
            self._server.close()
        if self._episodes is not None:
            self._episodes.environments.close()
        super().close()

    def sample(self, given: Iterable[Any] | None = None) -> Rollouts:
        """Sample rollouts for the step's prompts, or for the given rows."""
        method, seed, step = self._method, self.config.run.seed, self.step + 1
        size, self._resampled = len(self._rows), None
        if given is None:
            rollouts = self._sample_step(step)
        else:
            listed = [given] if isinstance(given, str | Mapping) else list(given)
            as_given = self.config.data.model_copy(update={"prepare": None})
            rows = read_rows("prompts", listed, as_given, self._purpose)
            prompts = tokenise_prompts(rows, self._encoder, cache=False)
            self._sync_weights()
            rollouts = self._start_groups(prompts, step)()
        if not method.redraws:
            return rollouts

        def draw(groups: list[int], turn: int) -> ScoredRollouts:
            if given is None:
                others = self._get_prompts(redrawn_prompts(size, len(groups), seed, step, turn))
            else:
                others = [prompts[group] for group in groups]
            new = self._start_groups(others, step, turn)()
            return ScoredRollouts(new, self.start_rewards(new, turn)())

        first = ScoredRollouts(rollouts, self.start_rewards(rollouts)())
        self._resampled = resample_tied_groups(first, draw, method)
        return self._resampled[0].rollouts

    @torch.no_grad()
    def score(self, batch: Rollouts, scores: Scores | None = None) -> Experience:
        """Add the rewards, and what the reference, a separate critic and a teacher say."""
        if self._scorer is None and scores is not None and scores.per_token.any():
            raise UsageError(f"update(): {self._method.label} does not learn from scores.")
        policy, values = self.runner, batch.values
        temperature = self.config.generation.temperature
        # The rewards may be computed on another device meanwhile.
        wait_for_scores = (
            self.start_rewards(batch) if scores is None else partial(_move_onto_mask, scores, batch)
        )
        reference = kl = None
        if self._algorithm.needs_reference:
            with self.clock.timing("reference"):
                reference = policy.reference_logprobs(batch.sequences, temperature)
                each_kl = sequence_kl(batch, reference).cpu()
        if values is None and self._algorithm.reads.values:
            with self.clock.timing("reference"):
                values = policy.critic_values(batch.sequences)
        taught = None
        if self._teacher is not None:
            with self.clock.timing("teacher"):
                if self._algorithm.needs_teacher == "logits":
                    batch = replace(batch, sequences=self._teacher.teach(batch.sequences))
                else:
                    taught = self._teacher.logprobs(batch.sequences, temperature)
        scores = wait_for_scores()
        if reference is not None and scores.scored.any():
            kl = each_kl[scores.scored.cpu()].mean().item()
        return Experience(batch, scores, reference, values, kl, taught)

    def update(self, batch: Rollouts, scored: Experience) -> StepResult:
        method, step, lr = self._method, self.step + 1, self.next_lr()
        epochs = (
            epoch_order(
                len(batch.rows), method.samples_per_prompt, self.config.run.seed, step, epoch
            )
            for epoch in range(method.update_epochs)
        )
        metrics = {"step": step, **summarise(scored, method)}
        if self._resampled is not None and self._resampled[0].rollouts is batch:
            metrics, self._resampled = metrics | self._resampled[1], None
        with self.clock.timing("update"), self._changing():
            learned = self._updater.update(scored, epochs, lr)
            self._count_step(learned["updates"], learned["skipped_updates"])
            if self._mask and step % self._mask.refresh_every == 0 and not self.non_finite_steps:
                self.runner.refresh_mask_policy()
        release(batch.episodes)
        tokens, samples = sum(map(len, batch.sequences.slots)), format_samples(batch, scored.scores)
        if not method.learns_from_rewards:
            samples = [{k: v for k, v in sample.items() if k != "reward"} for sample in samples]
        self._health.watch(metrics | learned, samples)
        return StepResult({**metrics, **learned, "lr": lr}, tokens, samples[:_SAMPLES_A_STEP])

    def recall(self, lines: Sequence[Metrics]) -> None:
        self._health.recall(lines)

    def require_progress(self) -> None:
        super().require_progress()
        self._health.require_lessons()

    @property
    def epoch(self) -> float:
        prompts_a_step = self._method.rollouts // self._method.samples_per_prompt
        return self.step * prompts_a_step / len(self._rows)

    def start_rewards(self, rollouts: Rollouts, *turn: int) -> Callable[[], Scores]:
        """Start scoring the completions, and return a function that waits for the scores."""
        if self._resampled is not None and (drawn := self._resampled[0]).rollouts is rollouts:
            return lambda: drawn.scores
        if self._scorer is None:
            return partial(_score_nothing, rollouts)
        limit, tokenizer = self.config.generation.max_new_tokens, self._source.tokenizer
        samples = Samples(
            rollouts.rows, rollouts.completions, rollouts.completion_ids, limit, tokenizer
        )
        if self._episodes and rollouts.episodes:
            samples = samples._replace(max_new_tokens=self._episodes.most_sampled)
            samples = samples.with_episodes(rollouts.episodes, rollouts.sequences.loss_mask)
        seeded = seeded_globals(self.config.run.seed, Stream.USER_REWARDS, self.step + 1, *turn)
        with self.clock.timing("rewards"), seeded, self._showing_progress():
            finish = self._scorer.start(samples)

        @self.clock.timing("rewards")
        def wait() -> Scores:
            return _move_onto_mask(finish(), rollouts)

        return wait

    def _get_prompts(self, indices: list[int]) -> list[Prompt]:
        return [Prompt(self._rows[index], self._prompts[index][0].prompt) for index in indices]

    def _sample_step(self, step: int) -> Rollouts:
        """Sample a step's rollouts. Under staleness, also start those of the next step."""
        method, seed = self._method, self.config.run.seed

        def start(step: int) -> Callable[[], Rollouts]:
            count = method.rollouts // method.samples_per_prompt
            prompts = self._get_prompts(prompts_for_step(len(self._rows), count, seed, step))
            return self._start_groups(prompts, step)

        wait, self._ahead = self._ahead.get(step), {}
        looks_ahead = self.config.sampler.staleness and step < self.steps
        if wait is None or looks_ahead:
            self._sync_weights()
        wait = wait or start(step)
        if looks_ahead:
            self._ahead = {step + 1: start(step + 1)}
        return wait()

    def _sync_weights(self) -> None:
        if self._server is not None:
            with self.clock.timing("sampling"):
                self._server.wait_until_idle()
        with self.clock.timing("sync" if self._server else "sampling"):
            self.sampler.sync_weights()

    def _start_groups(self, prompts: list[Prompt], step: int, *turn: int) -> Callable[[], Rollouts]:
        group = self._method.samples_per_prompt
        repeated = [prompt for prompt in prompts for _ in range(group)]
        keys = sequence_keys(len(repeated), self.config.run.seed, Stream.ROLLOUTS, step, *turn)
        with self.clock.timing("sampling"):
            wait = start_generating(self.sampler, self._episodes, repeated, keys, group)

        def finish() -> Rollouts:
            with self.clock.timing("sampling"):
                found = wait()
            with self.clock.timing("sampling" if found.cache else "rescoring"):
                return build_rollouts(repeated, found, self.runner, self.sampler.reader, self._mask)

        return finish

    def _evaluate(self) -> Evaluation:
        return self._evaluator(self.runner, self._server)

    def _measure_teacher_kl(self, sequences: Sequences) -> dict[str, Measurement]:
        """Measure the KL to the teacher over the whole vocabulary, in nats a token."""
        assert self._teacher is not None
        temperature = self.config.generation.temperature
        kl = self.runner.score(self._teacher.teach(sequences), temperature).teacher_kl
        assert kl is not None
        nats = masked(kl, sequences.mask).sum(-1).tolist()
        return {"teacher_kl": Measurement.ratio(nats, list(map(len, sequences.slots)))}

    def _method_state(self) -> dict[str, Any]:
        return self._algorithm.state_dict()

    def _load_method_state(self, state: Mapping[str, Any]) -> None:
        self._algorithm.load_state_dict(state)


def _get_critic(method: OnlineConfig, source: GeneratorSource) -> CriticKind | RewardCritic | None:
    if not isinstance(method, ActorCriticConfig):
        return None
    return RewardCritic(method.critic_from, source) if method.critic_from else method.critic


def _require_context(reader: RewardCritic | Teacher, sampling: Sampling) -> None:
    extent = sampling.texts.extent
    reader.check(Text([0] * extent.prompt, [], []), extent.longest - extent.prompt)


def _require_room_to_overlap(config: Config, device: torch.device) -> None:
    sampler, own = config.sampler, ranks.world.gpus_in_use or {device.index or 0}
    is_shared = not sampler.url and (not sampler.devices or own & set(sampler.devices))
    if sampler.staleness and device.type == "cuda" and is_shared:
        raise UsageError(
            "sampler.staleness: vLLM would sample while it has to sleep on the GPU that trains. "
            "Give it GPUs of its own in sampler.devices."
        )


def _score_nothing(rollouts: Rollouts) -> Scores:
    zeros = torch.zeros_like(rollouts.logprobs)
    return Scores(zeros, {}, torch.ones_like(rollouts.finished))


def _move_onto_mask(scores: Scores, rollouts: Rollouts) -> Scores:
    return replace(scores, per_token=onto_mask(scores.per_token, rollouts.mask))


def resample_tied_groups(
    drawn: ScoredRollouts, draw: Callable[[list[int], int], ScoredRollouts], method: OnlineConfig
) -> tuple[ScoredRollouts, Metrics]:
    """Replace the groups whose scores are all equal with new ones, as DAPO does.

    `draw` gets the tied groups and the turn, from 1. What is still tied at the end stays.
    """
    metrics: Metrics = {"resampled_groups": 0}
    if "reward" in (first := summarise_scores(drawn.scores)):
        metrics["first_reward"] = first["reward"]
    group_size = method.samples_per_prompt
    for turn in range(1, method.redraws + 1):
        is_tied = method.tied_groups(drawn.scores, drawn.rollouts)
        if not (groups := [group for group, tied in enumerate(is_tied) if tied]):
            break
        metrics["resampled_groups"] += len(groups)
        indices = range(len(is_tied) * group_size)
        staying = [index for index in indices if not is_tied[index // group_size]]
        leaving = [index for index in indices if is_tied[index // group_size]]
        release(drawn.rollouts.episodes and [drawn.rollouts.episodes[at] for at in leaving])
        width = max((len(drawn.rollouts.completion_ids[index]) for index in staying), default=0)
        drawn = ScoredRollouts(
            *(
                interleave([(leaving, new), (staying, select_rows(old, staying, width))])
                for old, new in zip(drawn, draw(groups, turn), strict=True)
            )
        )
    return drawn, metrics


def summarise(experience: Experience, method: OnlineConfig) -> Metrics:
    rollouts, scores = experience.rollouts, experience.scores
    group = method.samples_per_prompt
    can_tie = comparable(scores.scored, group).view(-1, group).any(-1).tolist()
    tied = list(compress(method.tied_groups(scores, rollouts), can_tie))
    rewards = summarise_scores(scores) | ({"tied_groups": fmean(tied)} if tied else {})
    return {
        **(rewards if method.learns_from_rewards else {}),
        **({} if experience.kl is None else {"kl": experience.kl}),
        "entropy": masked_mean(rollouts.entropy, rollouts.mask).item(),
        "response_tokens": fmean(map(len, rollouts.sequences.slots)),
        "truncated": fmean((~rollouts.finished).tolist()),
        **summarise_episodes(rollouts.episodes),
    }


def format_samples(rollouts: Rollouts, scores: Scores) -> list[Sample]:
    totals, finished = scores.list_totals(), rollouts.finished.tolist()
    transcripts = list_transcripts(rollouts.episodes)
    return [
        {
            "prompt": row["prompt"],
            "completion": rollouts.completions[at],
            "finished": finished[at],
            **{name: values[at] for name, values in transcripts.items()},
            "reward": totals[at],
            **{f"reward/{name}": values[at] for name, values in scores.by_name.items()},
        }
        for at, row in enumerate(rollouts.rows)
    ]
