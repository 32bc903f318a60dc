"""Drawing responses one token at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import NamedTuple

from torch import Tensor

from onetrunk.core.ops.batching import compact, length_mask, prompt_batches
from onetrunk.core.ops.graphs import CudaGraph, StepFunction
from onetrunk.core.ops.logprobs import apply_temperature, entropy_of
from onetrunk.core.ops.randomness import draw
from onetrunk.core.ops.transfer import on_device, take_rows
from onetrunk.core.types import AllowedSets, FrozenStates, Ids, Mask
from onetrunk.engine import ranks
from onetrunk.engine.policy import Policy
from onetrunk.model.kv_cache.decoding import Decoding, StaticDecoding
from onetrunk.model.network.passes import DecodePass, Prediction
from onetrunk.sampling.base import Generations, PolicyCache, Request
from onetrunk.sampling.restrictions import Restrictions
from onetrunk.sampling.stops import ResponseReader

# With graphs: the tokens between two reads by the host, and the ended rows that repay a new graph.
_STRIDE, _WORTH_LEAVING = 8, 16


class DrawBuffer:
    """The device writes it, and the host reads the tokens when it wants to know who has ended."""

    def __init__(self, rows: int, slots: int, has_ended: Callable[[Ids], bool]) -> None:
        self.responses: list[Ids] = [[] for _ in range(rows)]
        self.finished = [False] * rows
        self._columns: dict[str, Tensor] = {}
        self._shape = (rows, slots)
        self._has_ended = has_ended

    def write(self, rows: Tensor, position: Tensor, facts: dict[str, Tensor]) -> None:
        for name, values in facts.items():
            if name not in self._columns:
                self._columns[name] = values.new_zeros(*self._shape, *values.shape[1:])
            self._columns[name][rows, position] = values

    def read(self, rows: list[int], slots: slice) -> list[bool]:
        """Adds these slots' tokens to the responses. Returns whether each row goes on."""
        drawn = take_rows(self._columns["tokens"][:, slots], rows).tolist()
        for row, tokens in zip(rows, drawn, strict=True):
            for token in tokens:
                if not self.finished[row]:
                    self.responses[row].append(token)
                    self.finished[row] = self._has_ended(self.responses[row])
        return [not self.finished[row] for row in rows]

    def columns(self, mask: Mask) -> dict[str, Tensor]:
        """With zeros for what was drawn after a response's end."""
        columns = {name: column[:, : mask.shape[1]] for name, column in self._columns.items()}
        for column in columns.values():
            column.masked_fill_(~mask.view(*mask.shape, *[1] * (column.ndim - 2)), 0)
        return columns


class _Batch(NamedTuple):
    """On the device, and changed in place."""

    rows: Tensor
    keys: Tensor
    tokens: Tensor  # the latest
    position: Tensor  # of the next

    def select(self, keep: list[int]) -> "_Batch":
        rows, keys, tokens = (take_rows(part, keep) for part in self[:3])
        return _Batch(rows, keys, tokens, self.position)


class TokenLoop:
    def __init__(
        self, policy: Policy, reader: ResponseReader, restrictions: Restrictions, sharers: int
    ) -> None:
        """The cache holds a prompt once for up to `sharers` rows."""
        self._policy = policy
        self._reader = reader
        self._config = reader.config
        self._restrictions = restrictions
        self._sharers = sharers
        self._codec = restrictions.codec
        self._graphs = restrictions.is_static
        self._device = policy.device

    def run(self, requests: Sequence[Request]) -> Generations:
        """Draw a response to each request. Its key decides it, however the requests are batched."""
        plan, new_tokens, sharers = self._policy.plan, self._config.max_new_tokens, self._sharers
        prompts, keys = map(list, zip(*requests, strict=True))
        draws = DrawBuffer(len(prompts), new_tokens, self._reader.has_ended)
        kind = StaticDecoding if self._graphs else Decoding
        frozen: dict[int, FrozenStates] = {}
        for rows in prompt_batches(prompts, new_tokens, plan.sampling_tokens, sharers):
            batch = [prompts[row] for row in rows]
            decoding = kind(batch, new_tokens, plan.micro_batch_tokens, plan.cache_frozen, sharers)
            self._sample_batch(decoding, rows, keys, draws)
            for at, row in enumerate(rows):
                frozen[row] = decoding.frozen_states(at, len(draws.responses[row]))

        columns = draws.columns(length_mask(list(map(len, draws.responses)), self._device))
        every = range(len(prompts))
        cache = PolicyCache(
            columns["unrestricted"],
            columns["entropy"],
            columns.get("values"),
            AllowedSets(columns["allowed"], list(every), self._codec) if self._codec else None,
            [frozen[row] for row in every],
        )
        return Generations(draws.responses, draws.finished, columns["logprobs"], cache=cache)

    def _sample_batch(
        self, decoding: Decoding, rows: list[int], keys: list[int], draws: DrawBuffer
    ) -> None:
        parts = rows, [keys[row] for row in rows], [0] * len(rows), [0]
        batch = _Batch(*(on_device(part, self._device) for part in parts))
        self._draw(decoding, batch, draws, is_first=True)
        next_token = self._make_step(decoding, batch, draws)
        stride, new = _STRIDE if self._graphs else 1, slice(0, 1)
        while any(going_on := draws.read(rows, new)) and new.stop < self._config.max_new_tokens:
            if self._should_leave(going_on, self._config.max_new_tokens - new.stop):
                keep = compact(going_on)
                decoding.keep_rows(keep)
                rows, batch = [rows[at] for at in keep], batch.select(keep)
                next_token = self._make_step(decoding, batch, draws)
            new = slice(new.stop, min(new.stop + stride, self._config.max_new_tokens))
            if self._graphs:
                ranks.world.pulse.count_pass()  # a replay does not go through the engine
            for _ in range(new.start, new.stop):
                next_token()

    def _should_leave(self, going_on: list[bool], tokens_left: int) -> bool:
        ended = going_on.count(False)
        if not self._graphs:
            return ended > 0
        return ended >= max(_WORTH_LEAVING, len(going_on) / 2) and tokens_left > _STRIDE

    def _make_step(self, decoding: Decoding, batch: _Batch, draws: DrawBuffer) -> StepFunction:
        step = partial(self._draw, decoding, batch, draws)
        return CudaGraph(step, self._device) if self._graphs else step

    def _draw(
        self, decoding: Decoding, batch: _Batch, draws: DrawBuffer, is_first: bool = False
    ) -> None:
        if not is_first:
            decoding.append(batch.tokens)
        work = DecodePass(decoding, self._restrictions.mask is not None, self._config.guidance)
        facts = self._choose(self._policy.engine.forward(work), batch.keys, batch.position)
        draws.write(batch.rows, batch.position, facts)
        batch.tokens.copy_(facts["tokens"])
        batch.position.add_(1)

    def _choose(self, prediction: Prediction, keys: Tensor, position: Tensor) -> dict[str, Tensor]:
        facts = {} if prediction.values is None else {"values": prediction.values}
        temperature = self._config.temperature
        logits = apply_temperature(prediction.logits, temperature or 1.0)
        logprobs = unrestricted = logits.log_softmax(-1)
        if self._codec is not None:
            logprobs = self._restrictions(logprobs, prediction.mask_logits, position)
            facts["allowed"] = self._codec.pack(logprobs > -inf)
            logprobs = logprobs.log_softmax(-1)
        probabilities = logprobs.exp()
        tokens = draw(probabilities, keys, position) if temperature else logprobs.argmax(-1)
        facts["logprobs"] = logprobs.gather(1, tokens[:, None])[:, 0]
        facts["unrestricted"] = unrestricted.gather(1, tokens[:, None])[:, 0]
        facts["entropy"] = entropy_of(probabilities, logprobs)
        return facts | {"tokens": tokens}
