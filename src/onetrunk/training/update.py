"""An online step's update: the method's targets, then epochs of optimizer batches."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
import torch

from onetrunk.core.ops.advantages import masked, masked_mean, ratio_of, scale_gradient
from onetrunk.core.ops.transfer import take_rows
from onetrunk.core.types import Metrics, Outputs, PerToken, Rollouts, Terms
from onetrunk.engine import ranks
from onetrunk.engine.microbatches import GradientAccumulator, take_targets
from onetrunk.engine.policy import Policy, fetch_share
from onetrunk.methods.base import Targets
from onetrunk.methods.online import Experience, OnlineMethod
from onetrunk.sampling.config import GenerationConfig, SamplerConfig
from onetrunk.scoring.rewards.scorer import as_plain

logger = logging.getLogger(__name__)

_LOGIT_SIZE = 100  # about the largest that models give
_CLEAR_GAP = 1.0  # nats, in any precision


class PolicyUpdater:
    def __init__(
        self,
        policy: Policy,
        method: OnlineMethod,
        generation: GenerationConfig,
        sampler: SamplerConfig,
        batch_size: int,
    ) -> None:
        # The policy's own passes differ only in 16 bits, or where LongRoPE switches between turns.
        can_differ = sampler.engine != "local" or policy.numerics.is_mixed or policy.job.is_rescaled
        self._largest_weight = sampler.correction if can_differ and not method.imitates else None
        self._policy = policy
        self._engine = policy.engine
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
        rollouts, has_gradient = experience.rollouts, self._method.has_gradient(targets)
        for batch in self._iter_batches(epochs, targets, scored):
            read = _drop_idle_rows(rollouts, batch, has_gradient)
            logged = self._engine.gather(
                partial(self._accumulate, rollouts, targets, weights, batch, read)
            )
            metrics.setdefault("sampler_gap", logged.pop("sampler_gap"))  # before any update
            if self._method.should_stop(logged):
                self._engine.discard_gradient()
                break
            logged["grad_norm"] = self._engine.step(lr)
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

    @torch.enable_grad()
    def _accumulate(
        self,
        rollouts: Rollouts,
        targets: Targets,
        weights: PerToken | None,
        batch: list[int],
        read: list[int],
    ) -> Metrics:
        """Sum the gradient of one optimizer batch over micro-batches of the rows that are read."""
        whole = rollouts.sequences.select(read)
        mask = take_rows(rollouts.mask, batch)
        divisor = self._method.divisor(mask, self._generation.max_new_tokens)
        gradient = GradientAccumulator(self._policy, whole.examples, divisor, whole.owner_ranks)
        whole = fetch_share(whole, gradient.shares)
        temperature, reads, gaps = self._generation.temperature, self._method.reads._asdict(), []
        drawn = (
            rollouts.logprobs if rollouts.sampler_logprobs is None else rollouts.sampler_logprobs
        )

        def terms_of(part: list[int]) -> Terms:
            indices, sequences = [read[at] for at in part], whole.select(part)
            own = take_targets(targets, indices)

            def loss(outputs: Outputs) -> Terms:
                # The policy's term reads these log-probs, and a KL term the unrestricted ones.
                if weights is not None:
                    scaled = scale_gradient(outputs.logprobs, take_rows(weights, indices))
                    outputs = outputs._replace(logprobs=scaled)
                return self._method.loss(outputs, own, sequences.mask)

            outputs, terms = self._policy.compute_terms(
                sequences,
                temperature,
                loss,
                gradient.weigh if self._method.is_tokenwise else None,
                **reads,
            )
            gap = outputs.logprobs.detach() - take_rows(drawn, indices)
            gaps.append(masked(gap, sequences.mask).abs().max())
            return terms

        logged = gradient.gather(terms_of, whole.frozen)
        slots = rollouts.sequences.slots
        share = sum(len(slots[at]) for at in read) / sum(len(slots[at]) for at in batch)
        # The other rows' losses are known to be 0. Their other figures are not known.
        logged |= {name: mean * share for name, mean in logged.items() if name.endswith("_loss")}
        largest = float(np.max(ranks.all_gather(torch.stack(gaps).max().item())))  # NaN if any is
        return logged | {"sampler_gap": largest}

    def _check_gap(self, gap: float) -> None:
        if gap > self._largest_gap and not self._warned_of_gap:
            self._warned_of_gap = True
            logger.warning(
                f"Sampled and recomputed log-probs differ by {gap:.2g}, so training is off-policy. "
                "The rollouts are stale, or the model's output depends on the length of its batch "
                "(as with RoPE that is rescaled beyond some length)."
            )


def _drop_idle_rows(
    rollouts: Rollouts, batch: list[int], has_gradient: list[bool] | None
) -> list[int]:
    """Leave out the rows without a gradient, but keep the shortest if that is all of them.

    Its pass gives every engine the gradient of zeros on which the optimizer's moments still step.
    """
    learning = [index for index in batch if has_gradient is None or has_gradient[index]]
    prompts, responses = rollouts.sequences.prompts, rollouts.completion_ids
    return learning or [min(batch, key=lambda at: len(prompts[at]) + len(responses[at]))]
