"""Sampling, which doubles as the policy's first forward pass."""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from onetrunk.core.ops.batching import compact, prompt_batches
from onetrunk.core.ops.graphs import CudaGraph, StepFunction
from onetrunk.core.ops.logprobs import entropy_of, tempered
from onetrunk.core.ops.masks import length_mask
from onetrunk.core.ops.randomness import draw
from onetrunk.core.ops.transfer import on_device, take_rows
from onetrunk.core.types import AllowedSets, FrozenStates, Ids, Mask, Prompt, Rollouts, Sequences
from onetrunk.engine import ranks
from onetrunk.model.kv_cache.decoding import Decoding, StaticDecoding
from onetrunk.model.network.passes import Prediction
from onetrunk.sampling.local import Means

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

    def keeping(self, keep: list[int]) -> "_Batch":
        rows, keys, tokens = (take_rows(part, keep) for part in self[:3])
        return _Batch(rows, keys, tokens, self.position)


class TokenLoop:
    def __init__(self, means: Means, device: torch.device) -> None:
        self._means = means
        self._config = means.config
        self._codec = means.restrictions.codec
        self._graphs = means.restrictions.is_static
        self._device = device

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Prompt], keys: list[int], keep_frozen: bool) -> Rollouts:
        """A response to each prompt, decided by its key however the prompts are batched."""
        new_tokens = self._config.max_new_tokens
        ids = [prompt.ids for prompt in prompts]
        draws = DrawBuffer(len(prompts), new_tokens, self._means.reader.has_ended)
        kind = StaticDecoding if self._graphs else Decoding
        sharers = self._means.sharers
        frozen: dict[int, FrozenStates] = {}
        for rows in prompt_batches(ids, new_tokens, self._means.batch_tokens, sharers):
            decoding = kind(
                [ids[row] for row in rows],
                new_tokens,
                self._means.pass_tokens,
                keep_frozen,
                sharers,
            )
            self._sample_batch(decoding, rows, keys, draws)
            for at, row in enumerate(rows):
                frozen[row] = decoding.frozen_states(at, len(draws.responses[row]))

        mask = length_mask([len(response) for response in draws.responses], self._device)
        columns = draws.columns(mask)
        allowed = None
        if self._codec is not None:
            allowed = AllowedSets(columns["allowed"], list(range(len(prompts))), self._codec)
        in_order = [frozen[row] for row in range(len(prompts))]
        return Rollouts(
            rows=[prompt.row for prompt in prompts],
            completions=[
                self._means.reader.completion(response, prompt.row["prompt"])
                for prompt, response in zip(prompts, draws.responses, strict=True)
            ],
            sequences=Sequences(ids, draws.responses, mask, allowed, in_order),
            finished=on_device(draws.finished, self._device).bool(),
            logprobs=columns["logprobs"],
            unrestricted_logprobs=columns["unrestricted"],
            entropy=columns["entropy"],
            values=columns.get("values"),
        )

    def _sample_batch(
        self, decoding: Decoding, rows: list[int], keys: list[int], draws: DrawBuffer
    ) -> None:
        parts = rows, [keys[row] for row in rows], [0] * len(rows), [0]
        batch = _Batch(*(on_device(part, self._device) for part in parts))
        self._draw(decoding, batch, draws)
        next_token = self._stepping(decoding, batch, draws)
        stride, new = _STRIDE if self._graphs else 1, slice(0, 1)
        while any(going_on := draws.read(rows, new)) and new.stop < self._config.max_new_tokens:
            if self._should_leave(going_on, self._config.max_new_tokens - new.stop):
                keep = compact(going_on)
                decoding.keep_rows(keep)
                rows, batch = [rows[at] for at in keep], batch.keeping(keep)
                next_token = self._stepping(decoding, batch, draws)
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

    def _stepping(self, decoding: Decoding, batch: _Batch, draws: DrawBuffer) -> StepFunction:
        def step() -> None:
            decoding.append(batch.tokens)
            self._draw(decoding, batch, draws)

        return CudaGraph(step, self._device) if self._graphs else step

    def _draw(self, decoding: Decoding, batch: _Batch, draws: DrawBuffer) -> None:
        facts = self._choose(self._means.predict(decoding), batch.keys, batch.position)
        draws.write(batch.rows, batch.position, facts)
        batch.tokens.copy_(facts["tokens"])
        batch.position.add_(1)

    def _choose(self, prediction: Prediction, keys: Tensor, position: Tensor) -> dict[str, Tensor]:
        facts = {} if prediction.values is None else {"values": prediction.values}
        temperature = self._config.temperature
        logits = tempered(prediction.logits, temperature or 1.0)
        logprobs = unrestricted = logits.log_softmax(-1)
        if self._codec is not None:
            logprobs = self._means.restrictions(logprobs, prediction.mask_logits, position)
            facts["allowed"] = self._codec.pack(logprobs > -inf)
            logprobs = logprobs.log_softmax(-1)
        probabilities = logprobs.exp()
        tokens = draw(probabilities, keys, position) if temperature else logprobs.argmax(-1)
        facts["logprobs"] = logprobs.gather(1, tokens[:, None])[:, 0]
        facts["unrestricted"] = unrestricted.gather(1, tokens[:, None])[:, 0]
        facts["entropy"] = entropy_of(probabilities, logprobs)
        return facts | {"tokens": tokens}
