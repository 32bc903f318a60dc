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
    """Holds the draws on the device. The host reads the tokens to learn which rows have ended."""

    def __init__(self, num_rows: int, slots: int, has_ended: Callable[[Ids], bool]) -> None:
        self.responses: list[Ids] = [[] for _ in range(num_rows)]
        self.finished = [False] * num_rows
        self._columns: dict[str, Tensor] = {}
        self._shape = (num_rows, slots)
        self._has_ended = has_ended

    def write(self, indices: Tensor, position: Tensor, outputs: dict[str, Tensor]) -> None:
        for name, values in outputs.items():
            if name not in self._columns:
                self._columns[name] = values.new_zeros(*self._shape, *values.shape[1:])
            self._columns[name][indices, position] = values

    def read(self, indices: list[int], slots: slice) -> list[bool]:
        """Append these slots' tokens to the responses, and return whether each row goes on."""
        drawn = take_rows(self._columns["tokens"][:, slots], indices).tolist()
        for index, tokens in zip(indices, drawn, strict=True):
            for token in tokens:
                if not self.finished[index]:
                    self.responses[index].append(token)
                    self.finished[index] = self._has_ended(self.responses[index])
        return [not self.finished[index] for index in indices]

    def columns(self, mask: Mask) -> dict[str, Tensor]:
        """Return the recorded tensors, with zeros after each response's end."""
        columns = {name: column[:, : mask.shape[1]] for name, column in self._columns.items()}
        for column in columns.values():
            column.masked_fill_(~mask.view(*mask.shape, *[1] * (column.ndim - 2)), 0)
        return columns


class _Batch(NamedTuple):
    """The rows that are being decoded. The tensors are on the device, and change in place."""

    indices: Tensor
    keys: Tensor
    tokens: Tensor  # the latest
    position: Tensor  # of the next

    def select(self, keep: list[int]) -> "_Batch":
        indices, keys, tokens = (take_rows(part, keep) for part in self[:3])
        return _Batch(indices, keys, tokens, self.position)


class TokenLoop:
    def __init__(
        self, policy: Policy, reader: ResponseReader, restrictions: Restrictions, sharers: int
    ) -> None:
        """The KV cache holds a prompt once for up to `sharers` rows."""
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
        for indices in prompt_batches(prompts, new_tokens, plan.sampling_tokens, sharers):
            batch = [prompts[index] for index in indices]
            decoding = kind(batch, new_tokens, plan.micro_batch_tokens, plan.cache_frozen, sharers)
            self._sample_batch(decoding, indices, keys, draws)
            for at, index in enumerate(indices):
                frozen[index] = decoding.frozen_states(at, len(draws.responses[index]))

        columns = draws.columns(length_mask(list(map(len, draws.responses)), self._device))
        every = range(len(prompts))
        cache = PolicyCache(
            columns["unrestricted"],
            columns["entropy"],
            columns.get("values"),
            AllowedSets(columns["allowed"], list(every), self._codec) if self._codec else None,
            [frozen[index] for index in every],
        )
        return Generations(draws.responses, draws.finished, columns["logprobs"], cache=cache)

    def _sample_batch(
        self, decoding: Decoding, indices: list[int], keys: list[int], draws: DrawBuffer
    ) -> None:
        parts = indices, [keys[index] for index in indices], [0] * len(indices), [0]
        batch = _Batch(*(on_device(part, self._device) for part in parts))
        self._draw(decoding, batch, draws, is_first=True)
        next_token = self._make_step(decoding, batch, draws)
        stride, new = _STRIDE if self._graphs else 1, slice(0, 1)
        while any(going_on := draws.read(indices, new)) and new.stop < self._config.max_new_tokens:
            if self._should_drop_ended(going_on, self._config.max_new_tokens - new.stop):
                keep = compact(going_on)
                decoding.keep_rows(keep)
                indices, batch = [indices[at] for at in keep], batch.select(keep)
                next_token = self._make_step(decoding, batch, draws)
            new = slice(new.stop, min(new.stop + stride, self._config.max_new_tokens))
            if self._graphs:
                ranks.world.pulse.count_pass()  # a replay does not go through the engine
            for _ in range(new.start, new.stop):
                next_token()

    def _should_drop_ended(self, going_on: list[bool], tokens_left: int) -> bool:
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
        outputs = self._choose(self._policy.engine.forward(work), batch.keys, batch.position)
        draws.write(batch.indices, batch.position, outputs)
        batch.tokens.copy_(outputs["tokens"])
        batch.position.add_(1)

    def _choose(self, prediction: Prediction, keys: Tensor, position: Tensor) -> dict[str, Tensor]:
        outputs = {} if prediction.values is None else {"values": prediction.values}
        temperature = self._config.temperature
        logits = apply_temperature(prediction.logits, temperature or 1.0)
        logprobs = unrestricted = logits.log_softmax(-1)
        if self._codec is not None:
            logprobs = self._restrictions(logprobs, prediction.mask_logits, position)
            outputs["allowed"] = self._codec.pack(logprobs > -inf)
            logprobs = logprobs.log_softmax(-1)
        probabilities = logprobs.exp()
        tokens = draw(probabilities, keys, position) if temperature else logprobs.argmax(-1)
        outputs["logprobs"] = logprobs.gather(1, tokens[:, None])[:, 0]
        outputs["unrestricted"] = unrestricted.gather(1, tokens[:, None])[:, 0]
        outputs["entropy"] = entropy_of(probabilities, logprobs)
        return outputs | {"tokens": tokens}
