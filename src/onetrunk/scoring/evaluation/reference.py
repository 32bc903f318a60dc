"""A policy against a reference that is loaded after it: the KL, and preferences on pairs."""

import logging
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from onetrunk.core.errors import UsageError
from onetrunk.core.ops.advantages import k3, masked
from onetrunk.core.types import Extent, PerToken, Sequences
from onetrunk.data.columns.table import Rows
from onetrunk.data.config import DataConfig
from onetrunk.data.tokens.demonstrations import PreferenceEncoder
from onetrunk.data.tokens.table import TokenTable
from onetrunk.engine.memory.job import Job, Sampling, Texts
from onetrunk.engine.policy import Policy
from onetrunk.engine.ranks.tokens import tokenise_once
from onetrunk.methods.base import won_in_nats
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.network.trunk import has_q_heads
from onetrunk.sampling.config import GenerationConfig
from onetrunk.scoring.evaluation.repeats import by_row
from onetrunk.scoring.metrics.measurement import Measurement

logger = logging.getLogger(__name__)


class Reading(NamedTuple):
    """What one model makes of the policy's responses, and of the two sides of each pair."""

    logprobs: PerToken | None
    totals: Tensor | None


class ReferenceEvaluator:
    """Has a policy and its reference read the same tokens, each in its turn."""

    def __init__(
        self,
        rows: Rows,
        source: GeneratorSource,
        data: DataConfig,
        generation: GenerationConfig,
        sampling: Sampling | None,
    ) -> None:
        self._rows = len(rows)
        self._temperature = generation.temperature
        # KL is a mean over the policy's own draws, which those guided by Q heads are not.
        is_drawn = generation.temperature > 0 and not (generation.guidance and has_q_heads(source))
        self._sampling = sampling if is_drawn else None
        self._pairs = _tokenise_pairs(rows, source, data)

    @property
    def needs_reference(self) -> bool:
        return self._sampling is not None or self._pairs is not None

    def added_to(self, job: Job, reads_responses: bool = True) -> Job:
        every = [job.held_out_texts]
        if self._sampling is not None and reads_responses:
            every.append(
                self._sampling.texts._replace(rows=self._rows * self._sampling.texts.samples)
            )
        if self._pairs is not None:
            every.append(Texts(2 * len(self._pairs), self._pairs.extent, 2, 2))
        if not (texts := list(filter(None, every))):
            return job
        *most, shortest = zip(*(own.extent for own in texts), strict=True)
        extent = Extent._make([*map(max, most), min(shortest)])
        rows, group = max(own.rows for own in texts), max(own.group for own in texts)
        return replace(job, held_out_texts=Texts(rows, extent, group))

    def read(self, model: Policy, responses: Sequences | None) -> Reading:
        logprobs = None
        if responses is not None and self._sampling is not None:
            logprobs = masked(model.score(responses, self._temperature).logprobs, responses.mask)
        totals = None if self._pairs is None else model.all_totals(list(self._pairs))
        return Reading(logprobs, totals)

    def measure(self, policy: Reading, reference: Reading | None) -> dict[str, Measurement]:
        found = {}
        if reference and policy.logprobs is not None and reference.logprobs is not None:
            assert self._sampling is not None
            # As `sequence_kl` does in training, so that the two figures agree.
            log_ratio = policy.logprobs - reference.logprobs
            kl = (k3(log_ratio) if self._sampling.set_bytes else log_ratio).sum(-1)
            found["kl"] = by_row(Measurement.mean(kl.tolist()), self._sampling.texts.samples)
        if policy.totals is not None and self._pairs is not None:
            if reference and reference.totals is not None:
                found["preference_accuracy"] = self._accuracy(policy.totals - reference.totals)
            tokens = policy.totals.new_tensor([[t.labels for t in pair] for pair in self._pairs])
            found["likelihood_accuracy"] = self._accuracy(policy.totals / tokens.clamp(min=1))
        return found

    def _accuracy(self, scores: Tensor) -> Measurement:
        assert self._pairs is not None
        wins = won_in_nats(scores[:, 0] - scores[:, 1])
        return Measurement.mean(wins.tolist()).spread(self._pairs.row_indices.tolist(), self._rows)


def _tokenise_pairs(rows: Rows, source: GeneratorSource, data: DataConfig) -> TokenTable | None:
    if not all("chosen" in row and "rejected" in row for row in rows):
        return None
    try:
        return tokenise_once(rows, PreferenceEncoder(data, source), data.cache)
    except UsageError as error:  # the rows may have been meant only as prompts
        logger.warning(f"There is no accuracy on these pairs: {error}")
        return None
