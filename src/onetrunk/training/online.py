"""Learning from the policy's own samples."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from onetrunk import ranks
from onetrunk.config.schema import Config
from onetrunk.data.examples import tokenised
from onetrunk.data.order import optimizer_batches, prompts_for_step
from onetrunk.data.prompts import PromptEncoder
from onetrunk.evaluation.best import Best
from onetrunk.evaluation.panel import Panel
from onetrunk.evaluation.policies import PolicyEvaluator
from onetrunk.evaluation.result import Evaluation
from onetrunk.methods.base import Experience
from onetrunk.methods.ppo import ProximalConfig
from onetrunk.model.config import ModelConfig
from onetrunk.model.critic import RewardCritic
from onetrunk.model.generator import GeneratorSource
from onetrunk.model.generator_footprint import GeneratorFootprint
from onetrunk.model.trainable import has_adapter
from onetrunk.model.trunk import Needs
from onetrunk.ops.randomness import Stream, seeded_globals, sequence_keys
from onetrunk.rewards.samples import Samples
from onetrunk.rewards.scorer import Scorer
from onetrunk.rows.reading import read_rows
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.job import Job, Texts
from onetrunk.trainees.policy import Policy, check_stop_ids, sampling_of
from onetrunk.training.base import Step, Training
from onetrunk.training.health import Health
from onetrunk.training.learner import Learner
from onetrunk.training.summary import readable, summarised
from onetrunk.types import Metrics, Prompt, Rollouts, Scores, Text

_DEFAULT_STEPS = 100
_SAMPLES_A_STEP = 4


class OnlineTraining(Training):
    trainee: Policy

    def __init__(self, config: Config, method: ProximalConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._method = method
        self._algorithm = method.build()
        self._health = Health(method, config.generation)
        self.steps = config.run.steps or _DEFAULT_STEPS
        data, generation = config.data, config.generation

        self._rows, held_out = self._read("prompts")
        self._source = source = GeneratorSource(config.model)
        self._record_format(self._rows, source)
        check_stop_ids("generation", generation, source)
        mask = method.token_mask
        self._mask = mask = mask if mask and mask.excludes_any(source.vocabulary) else None
        self._critic = RewardCritic(method.critic_from, source) if method.critic_from else None
        self._encoder = PromptEncoder(data, source, generation.max_new_tokens)
        self._prompts = tokenised(self._rows, self._encoder, data.cache)
        if self._critic:
            longest = Text([0] * self._prompts.extent.prompt, [], [])
            self._critic.check(longest, generation.max_new_tokens)

        datasets = [self._rows] if held_out is None else [self._rows, held_out]
        self._scorer = Scorer(config.rewards, datasets, device)
        self._model_users = self._scorer.model_users
        if held_out is not None:
            panel = Panel(config.evaluation.metrics, self._scorer, held_out, device)
            self._evaluator = PolicyEvaluator(
                held_out,
                panel,
                source,
                data,
                config.evaluation_generation,
                config.run.seed,
                mask=mask if mask and mask.in_evaluation else None,
            )
            self.best = Best(config.evaluation, panel.figures)
            self._model_users = panel.model_users

    def _job(self, model: ModelConfig) -> Job:
        method, source, numerics = self._method, self._source, model.numerics(self.device)
        policy = GeneratorFootprint(source, model, numerics)
        critic = policy if method.critic == "separate" else None
        if self._critic:
            critic = GeneratorFootprint(self._critic.source, model, numerics)
        rollouts = sampling_of(
            method.rollouts,
            self._prompts.extent,
            self.config.generation,
            self._mask,
            source.vocabulary,
        )
        has_trained_adapter = source.adapter or has_adapter(model.name)
        job = Job(
            policy,
            Texts(method.batch_size, rollouts.texts.extent),
            rollouts,
            reference=policy.weights.snapshot if has_trained_adapter or not model.lora else 0,
            mask_policy=policy.weights.snapshot if self._mask else 0,
            critic=critic,
            entropy=self._algorithm.needs_entropy,
        )
        return job if self.best is None else self._evaluator.added_to(job)

    def _load(self, budget: Budget) -> None:
        config, method = self.config, self._method
        critic = self._critic or method.critic
        needs = Needs(reference=True, mask_policy=self._mask is not None, critic=critic)
        self.trainee = Policy(self._source, needs, config.optimizer, budget)
        self._learner = Learner(self.trainee, self._algorithm, config.generation.temperature)

    def advance(self) -> Step:
        rollouts = self.generate(None)
        experience = self._learner.experience(rollouts, self._scoring(rollouts))
        metrics = self._learn(experience)
        tokens = sum(map(len, rollouts.completion_ids))
        return Step(metrics, tokens, readable(rollouts, experience.scores)[:_SAMPLES_A_STEP])

    def generate(self, given: Iterable[Any] | None) -> Rollouts:
        method, seed, step = self._method, self.config.run.seed, self.step + 1
        if given is None:
            count = method.rollouts // method.samples_per_prompt
            indices = prompts_for_step(len(self._rows), count, seed, step)
            chosen = [Prompt(self._rows[i], self._prompts[i][0].prompt) for i in indices]
        else:
            listed = [given] if isinstance(given, str | Mapping) else list(given)
            rows = read_rows("prompts", listed, self.config.data, "prompts")
            chosen = self._encoder.prompts(rows, cache=False)
        repeated = [prompt for prompt in chosen for _ in range(method.samples_per_prompt)]
        keys = sequence_keys(len(repeated), seed, Stream.ROLLOUTS, step)
        return self.trainee.sample(repeated, keys, self.config.generation, self._mask)

    def score(self, rollouts: Rollouts) -> Scores:
        return self._scoring(rollouts)()

    def update(self, rollouts: Rollouts, scores: Scores) -> Metrics:
        scores = ranks.by_first(lambda: scores)  # the user's own could differ between processes
        return self._learn(self._learner.experience(rollouts, lambda: scores))

    def _scoring(self, rollouts: Rollouts) -> Callable[[], Scores]:
        limit = self.config.generation.max_new_tokens
        samples = Samples(rollouts.rows, rollouts.completions, rollouts.completion_ids, limit)
        with seeded_globals(self.config.run.seed, Stream.USER_REWARDS, self.step + 1):
            return self._scorer.start(samples)

    def _learn(self, experience: Experience) -> Metrics:
        method, step, lr = self._method, self.step + 1, self.next_lr()
        batches = optimizer_batches(
            len(experience.rollouts.rows),
            method.samples_per_prompt,
            method.batch_size,
            method.update_epochs,
            self.config.run.seed,
            step,
        )
        metrics = {"step": step, **summarised(experience, method.samples_per_prompt)}
        with self._changing():
            learned = self._learner.learn(experience, batches, lr)
            self._count_step(learned["updates"], learned["skipped_updates"])
            if self._mask and step % self._mask.refresh_every == 0 and not self.non_finite_steps:
                self.trainee.refresh_mask_policy()
        self._health.watch(metrics)
        return {**metrics, **learned, "lr": lr}

    def _evaluate(self) -> Evaluation:
        return self._evaluator(self.trainee)

    def _method_state(self) -> dict[str, Any]:
        return self._algorithm.state_dict()

    def _load_method_state(self, state: Mapping[str, Any]) -> None:
        self._algorithm.load_state_dict(state)
