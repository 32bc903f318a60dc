"""An online step's update: the method's targets, then a rule that moves the weights."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple, Protocol

import torch

from onetrunk.core.ops.advantages import masked, masked_mean, ratio_of
from onetrunk.core.types import Metrics, PerToken, Rollouts
from onetrunk.engine.policy import Policy
from onetrunk.methods.base import Targets
from onetrunk.methods.online import Experience, OnlineMethod
from onetrunk.sampling.config import GenerationConfig, SamplerConfig
from onetrunk.scoring.rewards.scorer import as_plain

logger = logging.getLogger(__name__)

_LOGIT_SIZE = 100  # about the largest that models give
_CLEAR_GAP = 1.0  # nats, in any precision


class Lesson(NamedTuple):
    """What a step's updates learn from. Each part has a row for every rollout."""

    rollouts: Rollouts
    targets: Targets
    weights: PerToken | None  # the sampler correction, by which the policy's loss is multiplied

    @property
    def drawn(self) -> PerToken:
        """The log-probs with which the tokens were sampled."""
        drawn = self.rollouts.sampler_logprobs
        return self.rollouts.logprobs if drawn is None else drawn


class UpdateRule(Protocol):
    def apply(self, lesson: Lesson, batches: Iterable[list[int]], lr: float) -> Iterator[Metrics]:
        """Move the weights, and yield each update's figures.

        An update was skipped if its `grad_norm` is not finite, and called off if it has none.
        """


class PolicyUpdater:
    def __init__(
        self,
        policy: Policy,
        method: OnlineMethod,
        rule: UpdateRule,
        generation: GenerationConfig,
        sampler: SamplerConfig,
        batch_size: int,
    ) -> None:
        # The policy's own passes differ only in 16 bits, or where LongRoPE switches between turns.
        can_differ = sampler.engine != "local" or policy.numerics.is_mixed or policy.job.is_rescaled
        self._largest_weight = sampler.correction if can_differ and not method.imitates else None
        self._policy = policy
        self._rule = rule
        self._method = method
        self._generation = generation
        self._batch_size = batch_size
        self._largest_gap = min(_LOGIT_SIZE * policy.numerics.tolerance, _CLEAR_GAP)
        self._warned_of_gap = sampler.staleness > 0  # then there is meant to be one

    def update(self, experience: Experience, epochs: Iterable[list[int]], lr: float) -> Metrics:
        """Run an epoch for each order of the rollouts, and return the batches' mean metrics."""
        before = self._method.state_dict()
        if not any(scored := self._method.counted(experience).tolist()):
            is_broken = int(not experience.rollouts.logprobs.isfinite().all())
            nothing = dict.fromkeys(("loss", "grad_norm"), math.nan if is_broken else 0.0)
            return {**nothing, "sampler_gap": 0.0, "updates": 0, "skipped_updates": is_broken}
        experience = self._match_rounding(experience)
        targets, figures = self._method.targets(experience)
        weights, metrics = self._weigh_tokens(experience)
        metrics |= {name: as_plain(figure) for name, figure in figures.items()}
        history: defaultdict[str, list[float]] = defaultdict(list)
        updates = skipped = 0
        rollouts, batches = experience.rollouts, self._iter_batches(epochs, targets, scored)
        for logged in self._rule.apply(Lesson(rollouts, targets, weights), batches, lr):
            metrics.setdefault("sampler_gap", logged.pop("sampler_gap", 0.0))  # before any update
            if "grad_norm" not in logged:
                continue
            if not math.isfinite(logged["grad_norm"]):
                skipped += 1
                continue
            updates += 1
            for name, value in logged.items():
                history[name].append(value)
        self._check_gap(metrics.setdefault("sampler_gap", 0.0))
        if not (updates or skipped or rollouts.logprobs.isfinite().all()):
            skipped = 1  # a broken model may sample nothing that is chosen to learn from
        if skipped and not updates:
            self._method.load_state_dict(before)  # such a step must not move the KL coefficient
        means = {name: fmean(values) for name, values in history.items()}
        counts = {"updates": updates, "skipped_updates": skipped}
        unknown = dict.fromkeys(("loss", "grad_norm"), math.nan if skipped else 0.0)
        return {**unknown, **means, **metrics, **counts}

    @torch.no_grad()
    def _match_rounding(self, experience: Experience) -> Experience:
        """Recompute the log-probs as the update will round them, where that matters."""
        method, rollouts = self._method, experience.rollouts
        matters = method.multiplies_ratios or (method.lacks_ratio and self._largest_weight)
        if not (matters and self._policy.numerics.is_mixed and rollouts.sampler_logprobs is None):
            return experience
        temperature = self._generation.temperature
        logprobs = self._policy.score(rollouts.sequences, temperature).logprobs
        rollouts = replace(rollouts, logprobs=logprobs, sampler_logprobs=rollouts.logprobs)
        return experience._replace(rollouts=rollouts)

    def _weigh_tokens(self, experience: Experience) -> tuple[PerToken | None, Metrics]:
        """Compute the sampler correction: the policy's probability over the sampler's, capped."""
        rollouts, mask, cap = experience.rollouts, experience.mask, self._largest_weight
        if cap is None or rollouts.sampler_logprobs is None:
            return None, {}
        ratios = masked(ratio_of(rollouts.logprobs - rollouts.sampler_logprobs), mask)
        weights = ratios.clamp(max=cap)
        return weights, {
            "sampler_weight": masked_mean(weights, mask).item(),
            "sampler_weight_max": ratios.max().item(),
            "sampler_weight_truncated": masked_mean((ratios > cap).float(), mask).item(),
        }

    def _iter_batches(
        self, epochs: Iterable[list[int]], targets: Targets, scored: list[bool]
    ) -> Iterator[list[int]]:
        for epoch, order in enumerate(epochs):
            if (chosen := self._method.chosen(targets, epoch)) is not None:
                order = [index for index in order if chosen[index]]
            for start in range(0, len(order), self._batch_size):
                # Only after the cut, so that a prompt's samples stay in one batch.
                if batch := [at for at in order[start : start + self._batch_size] if scored[at]]:
                    yield batch

    def _check_gap(self, gap: float) -> None:
        if gap > self._largest_gap and not self._warned_of_gap:
            self._warned_of_gap = True
            logger.warning(
                f"Sampled and recomputed log-probs differ by {gap:.2g}, so training is off-policy. "
                "The rollouts are stale, or the model's output depends on the length of its batch "
                "(as with RoPE that is rescaled beyond some length)."
            )
