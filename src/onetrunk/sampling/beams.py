"""Beam search, on the same cache and with the same stops as sampling."""

from collections.abc import Sequence
from math import inf

from torch import Tensor

from onetrunk.core.ops.batching import cached_tokens, token_batches
from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import Ids
from onetrunk.engine.policy import Policy
from onetrunk.model.kv_cache.decoding import Decoding
from onetrunk.model.kv_cache.slots import whole_wave
from onetrunk.model.network.passes import DecodePass, PrefillPass
from onetrunk.sampling.config import GenerationConfig
from onetrunk.sampling.restrictions import Restrictions
from onetrunk.sampling.stops import ResponseReader


class _Search:
    """One prompt's beams."""

    def __init__(self, config: GenerationConfig, reader: ResponseReader) -> None:
        self._config = config
        self._reader = reader
        self.beams: list[Ids] = [[]] * config.beams
        self.logprobs = [0.0] + [-inf] * (config.beams - 1)  # all start alike, so one counts
        self.finished: list[tuple[float, Ids]] = []

    def extend(self, candidates: list[tuple[float, int, int]]) -> list[int]:
        """Extend by (log-prob, beam, token) candidates, best first. Return the beams' parents."""
        width, length = self._config.beams, len(self.beams[0]) + 1
        divisor = length**self._config.length_penalty
        going_on: list[tuple[float, Ids, int]] = []
        for rank, (logprob, parent, token) in enumerate(candidates):
            response = [*self.beams[parent], token]
            if length < self._config.max_new_tokens and not self._reader.has_ended(response):
                going_on.append((logprob, response, parent))
            elif rank < width and logprob > -inf:
                self.finished.append((logprob / divisor, response))
            if len(going_on) == width:
                break
        self.finished = sorted(self.finished, key=lambda entry: -entry[0])[:width]
        if not going_on:
            return []
        if len(self.finished) == width and going_on[0][0] / divisor <= self.finished[-1][0]:
            return []
        going_on += [(-inf, *going_on[0][1:])] * (width - len(going_on))
        self.logprobs = [logprob for logprob, _, _ in going_on]
        self.beams = [response for _, response, _ in going_on]
        return [parent for _, _, parent in going_on]


class BeamSearch:
    def __init__(self, policy: Policy, reader: ResponseReader, restrictions: Restrictions) -> None:
        self._policy = policy
        self._reader = reader
        self._config = reader.config
        self._restrictions = restrictions

    def run(self, prompts: Sequence[Ids], sharers: int) -> list[Ids]:
        policy, width, new_tokens = self._policy, self._config.beams, self._config.max_new_tokens
        searches = [_Search(self._config, self._reader) for _ in prompts]
        sizes = [cached_tokens(width, len(prompt), new_tokens, sharers) for prompt in prompts]
        for batch in token_batches(sizes, policy.plan.sampling_tokens, tight=False):
            repeated = [prompts[index] for index in batch for _ in range(width)]
            wave = whole_wave(repeated, list(range(len(repeated))), sharers)
            is_masked = self._restrictions.mask is not None
            decoding = policy.start_decoding(repeated, wave, new_tokens, is_masked)
            policy.engine.forward(PrefillPass(decoding))
            active = [searches[index] for index in batch]
            while active:
                active = self._step(decoding, active)
        return [search.finished[0][1] for search in searches]

    def _step(self, decoding: Decoding, active: list[_Search]) -> list[_Search]:
        decoding.prepare(1)
        prediction = self._policy.engine.decode(DecodePass(decoding, self._config.guidance))
        logprobs = prediction.logits.float().log_softmax(-1)
        logprobs = self._restrictions(logprobs, prediction.mask_logits, len(active[0].beams[0]))
        keep, going_on = [], []
        for at, candidates in enumerate(self._top_candidates(logprobs, active)):
            if parents := active[at].extend(candidates):
                keep += [at * self._config.beams + parent for parent in parents]
                going_on.append(active[at])
        if going_on:
            tokens = [beam[-1] for search in going_on for beam in search.beams]
            decoding.keep(keep)
            decoding.append(on_device(tokens, logprobs.device))
        return going_on

    def _top_candidates(
        self, logprobs: Tensor, active: list[_Search]
    ) -> list[list[tuple[float, int, int]]]:
        stop_ids, vocabulary = self._reader.stop_ids, logprobs.shape[1]
        so_far = logprobs.new_tensor([value for search in active for value in search.logprobs])
        totals = (logprobs + so_far[:, None]).view(len(active), -1)
        # Enough to fill the beams even if every one of them can stop in every way.
        count = self._config.beams * (1 + len(stop_ids) + len(self._config.stop))
        values, places = totals.topk(min(count, totals.shape[1]))
        return [
            [(value, *divmod(place, vocabulary)) for value, place in zip(*best, strict=True)]
            for best in zip(values.tolist(), places.tolist(), strict=True)
        ]
