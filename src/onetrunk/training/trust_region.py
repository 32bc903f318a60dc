"""TRPO's rule for the update: one natural-gradient step on all rollouts, within a KL limit."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from onetrunk.core.ops.advantages import masked, masked_mean
from onetrunk.core.ops.conjugate_gradient import conjugate_gradient, dot
from onetrunk.core.ops.transfer import take_rows
from onetrunk.core.types import Metrics, Outputs, PerToken, Sequences, Terms
from onetrunk.engine.microbatches import GradientAccumulator, take_targets
from onetrunk.engine.policy import Policy, fetch_share
from onetrunk.engine.weight_space import WeightSpace
from onetrunk.methods.trpo import TRPO
from onetrunk.model.network.passes import CriticPass
from onetrunk.training.update import Lesson


class TrustRegion:
    def __init__(self, policy: Policy, method: TRPO, temperature: float) -> None:
        self._policy = policy
        self._method = method
        self._config = method.config
        self._temperature = temperature

    def apply(self, lesson: Lesson, batches: Iterable[list[int]], lr: float) -> Iterator[Metrics]:
        """Make one update, in which the optimizer fits the critic to the batches."""
        batches = list(batches)
        rows = sorted({row for batch in batches for row in batch})
        sequences = lesson.rollouts.sequences.select(rows)
        space = WeightSpace(self._policy, sequences, self._temperature)
        gradient = space.gradient(partial(self._sum_loss, lesson, rows))
        logged = {"grad_norm": math.sqrt(dot(gradient, gradient))}
        if math.isfinite(logged["grad_norm"]):
            logged |= self._fit_critic(lesson, batches, lr)
        if math.isfinite(logged["grad_norm"]):
            with self._policy.budget.unsplittable("in the natural gradient's step"):
                step = self._find_step(space, gradient)
                logged |= self._search_line(space, step, lesson, rows)
        yield logged

    def _find_step(self, space: WeightSpace, gradient: Tensor) -> Tensor:
        """Return the natural-gradient step whose KL would be `max_kl` if that were quadratic."""
        config = self._config

        def multiply(vector: Tensor) -> Tensor:
            return space.fisher_product(vector).add_(vector, alpha=config.cg_damping)

        direction, curvature = conjugate_gradient(multiply, gradient, config.cg_steps)
        return direction.mul_(-math.sqrt(2 * config.max_kl / curvature) if curvature > 0 else 0)

    @torch.no_grad()
    def _search_line(
        self, space: WeightSpace, step: Tensor, lesson: Lesson, rows: list[int]
    ) -> Metrics:
        """Take the longest share of the step that lowers the loss within the region, or none."""
        config, start, sequences = self._config, space.position(), lesson.rollouts.sequences
        sequences = sequences.select(rows)
        sequences = replace(sequences, teaching=space.remember(sequences, start))

        def measure() -> tuple[Outputs, float]:
            entropy = self._method.reads.entropy
            outputs = self._policy.score(sequences, self._temperature, entropy=entropy)
            losses = self._losses(lesson, rows, outputs, sequences)
            return outputs, masked_mean(losses, sequences.mask).item()

        outputs, loss = measure()
        gap = masked(outputs.logprobs - take_rows(lesson.drawn, rows), sequences.mask).abs().max()
        logged = {"loss": loss, "sampler_gap": gap.item()}
        for attempt in range(config.line_search_steps):
            share = config.line_search_shrink**attempt
            space.move_to(start.add(step, alpha=share))
            outputs, new_loss = measure()
            assert outputs.teacher_kl is not None
            kl = masked_mean(outputs.teacher_kl, sequences.mask).item()
            if kl < config.max_kl and new_loss < loss:
                return logged | {"update_kl": kl, "step_share": share, "gain": loss - new_loss}
        space.move_to(start)
        return logged | {"update_kl": 0.0, "step_share": 0.0, "gain": 0.0}

    def _sum_loss(
        self, lesson: Lesson, rows: list[int], part: list[int], sequences: Sequences
    ) -> Tensor:
        policy, entropy = self._policy, self._method.reads.entropy
        outputs = policy.network(policy.logprob_pass(sequences, self._temperature, entropy=entropy))
        return self._losses(lesson, [rows[at] for at in part], outputs, sequences).sum()

    def _losses(
        self, lesson: Lesson, rows: list[int], outputs: Outputs, sequences: Sequences
    ) -> PerToken:
        targets = take_targets(lesson.targets, rows)
        if lesson.weights is not None:  # the line search compares values, and not gradients
            targets["advantages"] = targets["advantages"] * take_rows(lesson.weights, rows)
        return masked(self._method.loss(outputs, targets, sequences.mask).loss, sequences.mask)

    def _fit_critic(self, lesson: Lesson, batches: list[list[int]], lr: float) -> Metrics:
        engine, losses = self._policy.engine, []
        for batch in batches:
            logged = engine.gather(partial(self._accumulate_critic, lesson, batch))
            if not math.isfinite(norm := engine.step(lr)):
                return {"grad_norm": norm}
            losses.append(logged["value_loss"])
        return {"value_loss": fmean(losses)}

    @torch.enable_grad()
    def _accumulate_critic(self, lesson: Lesson, batch: list[int]) -> Metrics:
        whole = replace(lesson.rollouts.sequences, allowed=None).select(batch)
        divisor = whole.mask.sum()
        gradient = GradientAccumulator(self._policy, whole.examples, divisor, whole.owner_ranks)
        whole = fetch_share(whole, gradient.shares)

        def terms_of(part: list[int]) -> Terms:
            sequences = whole.select(part)
            values = self._policy.engine.forward(CriticPass(sequences))
            targets = take_targets(lesson.targets, [batch[at] for at in part])
            return self._method.critic_loss(values, targets, sequences.mask)

        return gradient.gather(terms_of, whole.frozen)
