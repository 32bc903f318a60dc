"""One step's learning: the reference pass, the method's targets, and the optimizer batches."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean

import numpy as np
import torch

from onetrunk import ranks
from onetrunk.methods.base import Experience, OnlineMethod, Targets
from onetrunk.model.passes import Scoring
from onetrunk.ops.estimates import masked, sequence_kl
from onetrunk.trainees.joining import brought_here
from onetrunk.trainees.policy import Policy
from onetrunk.training.gradient import Gradient
from onetrunk.types import Metrics, Rollouts, Scores, Sequences

logger = logging.getLogger(__name__)

_LOGIT_SIZE = 100  # about the largest that models give
_CLEAR_GAP = 1.0  # nats, in any precision


class Learner:
    def __init__(self, policy: Policy, method: OnlineMethod, temperature: float) -> None:
        self._policy = policy
        self._engine = policy.engine
        self._budget = policy.budget
        self._method = method
        self._temperature = temperature
        self._warned_of_gap = False

    @torch.no_grad()
    def experience(self, rollouts: Rollouts, scores: Callable[[], Scores]) -> Experience:
        """Adds what sampling could not give: reference log-probs and a separate critic's values.

        The scores are asked for last, since they may be on their way from another device.
        """
        sequences, values = rollouts.sequences, rollouts.values
        reference = self._policy.reference_logprobs(sequences, self._temperature)
        if values is None:
            values = self._policy.values(sequences)
        kl = sequence_kl(rollouts, reference).mean().item()
        return Experience(rollouts, scores(), reference, values, kl)

    def learn(self, experience: Experience, batches: Iterable[list[int]], lr: float) -> Metrics:
        """Takes an optimizer step on each batch. The metrics are means over the batches."""
        before = self._method.state_dict()
        targets, metrics = self._method.targets(experience)
        history: defaultdict[str, list[float]] = defaultdict(list)
        updates = skipped = 0
        for batch in batches:
            logged = self._engine.gather(
                partial(self._accumulate, experience.rollouts, targets, batch)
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
        self._check_gap(metrics["sampler_gap"])
        if skipped and not updates:
            self._method.load_state_dict(before)  # such a step must not move the KL coefficient
        means = {name: fmean(values) for name, values in history.items()}
        counts = {"updates": updates, "skipped_updates": skipped}
        return {"loss": math.nan, "grad_norm": math.nan, **means, **metrics, **counts}

    @torch.enable_grad()
    def _accumulate(self, rollouts: Rollouts, targets: Targets, batch: list[int]) -> Metrics:
        """The gradient of one optimizer batch, gathered over micro-batches of similar length."""
        whole = rollouts.sequences.select(batch)
        divisor, tokens = self._method.divisor(whole.mask), self._budget.plan.micro_batch_tokens
        gradient = Gradient(self._engine, divisor, whole.lengths, tokens, whole.homes)
        whole = brought_here(whole, gradient.shares)
        gaps = []
        for part in gradient.micro_batches():
            rows, sequences = [batch[at] for at in part], whole.select(part)
            outputs = self._engine.forward(self._scoring(sequences))
            selected = {name: target[rows] for name, target in targets.items()}
            gradient.add(self._method.loss(outputs, selected, sequences.mask))
            gap = outputs.logprobs.detach() - rollouts.logprobs[rows]
            gaps.append(masked(gap, sequences.mask).abs().max())
        largest = float(np.max(ranks.gathered(torch.stack(gaps).max().item())))  # NaN if any is
        return gradient.means() | {"sampler_gap": largest}

    def _check_gap(self, gap: float) -> None:
        if (
            gap > min(_LOGIT_SIZE * self._policy.numerics.tolerance, _CLEAR_GAP)
            and not self._warned_of_gap
        ):
            self._warned_of_gap = True
            logger.warning(
                f"Sampled and recomputed log-probs differ by {gap:.2g}, so training is off-policy. "
                "The rollouts are stale, or the model's output depends on the length of its batch "
                "(as with RoPE that is rescaled beyond some length)."
            )

    def _scoring(self, sequences: Sequences) -> Scoring:
        wanted = {"entropy": self._method.needs_entropy, "values": True}
        return Scoring(sequences, self._temperature, self._budget.plan.head_tokens, **wanted)
