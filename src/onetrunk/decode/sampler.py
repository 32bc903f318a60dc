"""Sampling, which doubles as the policy's first forward pass."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from onetrunk.decode.config import GenerationConfig
from onetrunk.decode.restrictions import Restrictions
from onetrunk.decode.text import ResponseReader
from onetrunk.model.decoding import Decoding
from onetrunk.model.passes import NextToken, Prediction
from onetrunk.model.root import Forward
from onetrunk.ops.batching import length_mask, prompt_batches
from onetrunk.ops.logprobs import entropy_of, tempered
from onetrunk.ops.randomness import draw
from onetrunk.types import AllowedSets, FrozenStates, Ids, Prompt, Rollouts, Sequences


class _Tape:
    """What is kept of each draw, for all of a step's sequences."""

    def __init__(self, rows: int, slots: int) -> None:
        self.responses: list[Ids] = [[] for _ in range(rows)]
        self.frozen: dict[int, FrozenStates] = {}
        self.columns: dict[str, Tensor] = {}
        self._shape = (rows, slots)

    def write(self, rows: Tensor, position: int, facts: dict[str, Tensor]) -> None:
        for name, values in facts.items():
            if name not in self.columns:
                self.columns[name] = values.new_zeros(*self._shape, *values.shape[1:])
            self.columns[name][rows, position] = values


class Sampler:
    def __init__(
        self,
        forward: Forward,
        config: GenerationConfig,
        reader: ResponseReader,
        restrictions: Restrictions,
        batch_tokens: int,
        pass_tokens: int,
        device: torch.device,
    ) -> None:
        self._forward = forward
        self._config = config
        self._reader = reader
        self._restrictions = restrictions
        self._codec = restrictions.codec
        self._batch_tokens = batch_tokens
        self._pass_tokens = pass_tokens
        self._device = device

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Prompt], keys: list[int], keep_frozen: bool) -> Rollouts:
        """A response to each prompt, decided by its key however the prompts are batched."""
        new_tokens = self._config.max_new_tokens
        ids = [prompt.ids for prompt in prompts]
        tape = _Tape(len(prompts), new_tokens)
        for rows in prompt_batches(ids, new_tokens, self._batch_tokens):
            decoding = Decoding(
                [ids[row] for row in rows], new_tokens, self._pass_tokens, keep_frozen
            )
            self._sample_batch(decoding, rows, keys, tape)
            for at, row in enumerate(rows):
                tape.frozen[row] = decoding.frozen_states(at, len(tape.responses[row]))

        mask = length_mask([len(response) for response in tape.responses], self._device)
        columns = {name: column[:, : mask.shape[1]] for name, column in tape.columns.items()}
        allowed = AllowedSets(columns["allowed"], self._codec) if self._codec else None
        frozen = [tape.frozen[row] for row in range(len(prompts))]
        finished = [self._reader.has_ended(response) for response in tape.responses]
        return Rollouts(
            rows=[prompt.row for prompt in prompts],
            completions=[
                self._reader.completion(response, prompt.row["prompt"])
                for prompt, response in zip(prompts, tape.responses, strict=True)
            ],
            sequences=Sequences(ids, tape.responses, mask, allowed, frozen),
            finished=torch.tensor(finished, device=self._device),
            logprobs=columns["logprobs"],
            unrestricted_logprobs=columns["unrestricted"],
            entropy=columns["entropy"],
            values=columns.get("values"),
        )

    def _sample_batch(
        self, decoding: Decoding, rows: list[int], keys: list[int], tape: _Tape
    ) -> None:
        step = NextToken(decoding, self._restrictions.mask is not None, self._config.guidance)
        for position in range(self._config.max_new_tokens):
            active, active_keys = torch.tensor(
                [rows, [keys[row] for row in rows]], device=self._device
            )
            tokens, facts = self._draw(self._forward(step), active_keys, position)
            tape.write(active, position, facts)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                tape.responses[row].append(token)
            keep = _compacted([not self._reader.has_ended(tape.responses[row]) for row in rows])
            if not keep:
                return
            decoding.advance(tokens[keep], keep)
            rows = [rows[at] for at in keep]

    def _draw(
        self, prediction: Prediction, keys: Tensor, position: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        facts = {} if prediction.values is None else {"values": prediction.values}
        temperature = self._config.temperature
        logits = tempered(prediction.logits, temperature or 1.0)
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
        return tokens, facts


def _compacted(going_on: list[bool]) -> list[int]:
    """The rows that go on, the last ones moved into the gaps so that the others stay in place."""
    count = sum(going_on)
    movers = (at for at in range(count, len(going_on)) if going_on[at])
    return [at if going_on[at] else next(movers) for at in range(count)]
