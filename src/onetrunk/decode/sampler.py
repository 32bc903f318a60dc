"""Sampling, which doubles as the policy's first forward pass."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from onetrunk import ranks
from onetrunk.decode.means import Means
from onetrunk.decode.tape import Tape
from onetrunk.indices import on_device, picked
from onetrunk.model.decoding import Decoding
from onetrunk.model.passes import Prediction
from onetrunk.model.static_decoding import StaticDecoding
from onetrunk.ops.batching import compacted, prompt_batches
from onetrunk.ops.graphs import Replayed, Step
from onetrunk.ops.logprobs import entropy_of, tempered
from onetrunk.ops.masks import length_mask
from onetrunk.ops.randomness import draw
from onetrunk.types import AllowedSets, FrozenStates, Prompt, Rollouts, Sequences

# With graphs: the tokens between two reads by the host, and the ended rows that repay a new graph.
_STRIDE, _WORTH_LEAVING = 8, 16


class _Batch(NamedTuple):
    """On the device, and changed in place."""

    rows: Tensor
    keys: Tensor
    tokens: Tensor  # the latest
    position: Tensor  # of the next

    def keeping(self, keep: list[int]) -> "_Batch":
        rows, keys, tokens = (picked(part, keep) for part in self[:3])
        return _Batch(rows, keys, tokens, self.position)


class Sampler:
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
        tape = Tape(len(prompts), new_tokens, self._means.reader.has_ended)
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
            self._sample_batch(decoding, rows, keys, tape)
            for at, row in enumerate(rows):
                frozen[row] = decoding.frozen_states(at, len(tape.responses[row]))

        mask = length_mask([len(response) for response in tape.responses], self._device)
        columns = tape.columns(mask)
        allowed = None
        if self._codec is not None:
            allowed = AllowedSets(columns["allowed"], list(range(len(prompts))), self._codec)
        in_order = [frozen[row] for row in range(len(prompts))]
        return Rollouts(
            rows=[prompt.row for prompt in prompts],
            completions=[
                self._means.reader.completion(response, prompt.row["prompt"])
                for prompt, response in zip(prompts, tape.responses, strict=True)
            ],
            sequences=Sequences(ids, tape.responses, mask, allowed, in_order),
            finished=on_device(tape.finished, self._device).bool(),
            logprobs=columns["logprobs"],
            unrestricted_logprobs=columns["unrestricted"],
            entropy=columns["entropy"],
            values=columns.get("values"),
        )

    def _sample_batch(
        self, decoding: Decoding, rows: list[int], keys: list[int], tape: Tape
    ) -> None:
        parts = rows, [keys[row] for row in rows], [0] * len(rows), [0]
        batch = _Batch(*(on_device(part, self._device) for part in parts))
        self._draw(decoding, batch, tape)
        next_token = self._stepping(decoding, batch, tape)
        stride, new = _STRIDE if self._graphs else 1, slice(0, 1)
        while any(going_on := tape.read(rows, new)) and new.stop < self._config.max_new_tokens:
            if self._should_leave(going_on, self._config.max_new_tokens - new.stop):
                keep = compacted(going_on)
                decoding.keep_rows(keep)
                rows, batch = [rows[at] for at in keep], batch.keeping(keep)
                next_token = self._stepping(decoding, batch, tape)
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

    def _stepping(self, decoding: Decoding, batch: _Batch, tape: Tape) -> Step:
        def step() -> None:
            decoding.append(batch.tokens)
            self._draw(decoding, batch, tape)

        return Replayed(step, self._device) if self._graphs else step

    def _draw(self, decoding: Decoding, batch: _Batch, tape: Tape) -> None:
        facts = self._choose(self._means.predict(decoding), batch.keys, batch.position)
        tape.write(batch.rows, batch.position, facts)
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
