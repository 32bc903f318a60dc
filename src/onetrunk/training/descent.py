"""The usual rule for the update: a step of the optimizer on each batch's gradient."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch

from onetrunk.core.ops.advantages import masked, scale_gradient
from onetrunk.core.ops.transfer import take_rows
from onetrunk.core.types import Metrics, Outputs, Rollouts, Terms
from onetrunk.engine import ranks
from onetrunk.engine.microbatches import GradientAccumulator, take_targets
from onetrunk.engine.policy import Policy, fetch_share
from onetrunk.methods.online import OnlineMethod
from onetrunk.sampling.config import GenerationConfig
from onetrunk.training.update import Lesson


class GradientDescent:
    def __init__(self, policy: Policy, method: OnlineMethod, generation: GenerationConfig) -> None:
        self._policy = policy
        self._method = method
        self._generation = generation

    def apply(self, lesson: Lesson, batches: Iterable[list[int]], lr: float) -> Iterator[Metrics]:
        engine, has_gradient = self._policy.engine, self._method.has_gradient(lesson.targets)
        for batch in batches:
            read = _drop_idle_rows(lesson.rollouts, batch, has_gradient)
            logged = engine.gather(partial(self._accumulate, lesson, batch, read))
            if self._method.should_stop(logged):
                engine.discard_gradient()
                yield logged
                return
            yield logged | {"grad_norm": engine.step(lr)}

    @torch.enable_grad()
    def _accumulate(self, lesson: Lesson, batch: list[int], read: list[int]) -> Metrics:
        """Sum the gradient of one optimizer batch over micro-batches of the rows that are read."""
        rollouts, targets, weights = lesson
        whole = rollouts.sequences.select(read)
        mask = take_rows(rollouts.mask, batch)
        divisor = self._method.divisor(mask, self._generation.max_new_tokens)
        gradient = GradientAccumulator(self._policy, whole.examples, divisor, whole.owner_ranks)
        whole = fetch_share(whole, gradient.shares)
        temperature, reads, gaps = self._generation.temperature, self._method.reads._asdict(), []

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
            gap = outputs.logprobs.detach() - take_rows(lesson.drawn, indices)
            gaps.append(masked(gap, sequences.mask).abs().max())
            return terms

        logged = gradient.gather(terms_of, whole.frozen)
        slots = rollouts.sequences.slots
        share = sum(len(slots[at]) for at in read) / sum(len(slots[at]) for at in batch)
        # The other rows' losses are known to be 0. Their other figures are not known.
        logged |= {name: mean * share for name, mean in logged.items() if name.endswith("_loss")}
        largest = float(np.max(ranks.all_gather(torch.stack(gaps).max().item())))  # NaN if any is
        return logged | {"sampler_gap": largest}


def _drop_idle_rows(
    rollouts: Rollouts, batch: list[int], has_gradient: list[bool] | None
) -> list[int]:
    """Leave out the rows without a gradient, but keep the shortest if that is all of them.

    Its pass gives every engine the gradient of zeros on which the optimizer's moments still step.
    """
    learning = [index for index in batch if has_gradient is None or has_gradient[index]]
    prompts, responses = rollouts.sequences.prompts, rollouts.completion_ids
    return learning or [min(batch, key=lambda at: len(prompts[at]) + len(responses[at]))]
