"""Reading prompts before their rows are decoded, and one pass of a policy with its twins."""

from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from onetrunk.core.ops.batching import token_batches
from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import Ids
from onetrunk.model.kv_cache.cache import advance_skipped, build_prompt_cache
from onetrunk.model.network.language_model import Encoded, LanguageModel, States
from onetrunk.model.patches.reroute import hidden_in, record_outputs, skip_blocks

# transformers takes a pass of one column for a decoding step, and masks no recurrent layer in it.
LEAST_COLUMNS = 2


class Reader(NamedTuple):
    """A model with its encoder output and its cache."""

    model: LanguageModel
    encoded: Encoded | None
    cache: Cache


class Window(NamedTuple):
    """What one pass reads: the next columns of some rows."""

    ids: Tensor
    mask: Tensor  # of the earlier columns too
    positions: Tensor
    totals: Tensor  # the length that each row can reach


class Past(NamedTuple):
    """The keys and values of a prompt's first tokens, from an earlier turn."""

    length: int
    tensors: list[list[list[Tensor]]]  # by model and layer, each of the form [heads, length, width]


def read_window(readers: Sequence[Reader], window: Window) -> tuple[list[States], Tensor | None]:
    """Run the window through each model. Return their states, and the frozen blocks' output."""
    first, *twins = readers
    model, frozen = first.model, first.model.fast_paths.frozen_blocks
    if not frozen:
        return list(map(_decode, readers, repeat(window))), None
    with record_outputs(model.model.get_submodule(f"{model.anatomy.blocks}.{frozen[-1]}")) as found:
        states = _decode(first, window)
    hidden = hidden_in(found[0])
    return [states, *(_decode_above(hidden, twin, window) for twin in twins)], hidden


def _decode(reader: Reader, window: Window) -> States:
    model, (rows, width) = reader.model, window.ids.shape
    options = model.anatomy.caching.options(reader.cache, window.positions)
    with model.long_rope.by_row(window.totals), model.read_only_at([[width - 1]] * rows, width):
        return model.decode(window.ids, window.mask, reader.encoded, **options)


def _decode_above(hidden: Tensor, twin: Reader, window: Window) -> States:
    """Run a twin, reusing the policy's output of the frozen blocks."""
    model, frozen = twin.model, twin.model.fast_paths.frozen_blocks
    if not model.fast_paths.twin_decoding:
        return _decode(twin, window)
    with skip_blocks(model.model, model.anatomy, frozen, hidden):
        states = _decode(twin, window)
    advance_skipped(twin.cache, frozen, hidden)
    return states


class Prefill:
    """Distinct prompts, read up to the decoder's last token, which a decoding step then reads.

    They are padded on the left, and no pass has much more than `pass_tokens` tokens. With
    `pasts`, reading begins at the first column that some row's past lacks.
    """

    def __init__(
        self,
        models: Sequence[LanguageModel],
        prompts: list[Ids],
        new_tokens: int,
        pass_tokens: int,
        pasts: Sequence[Past] = (),
    ) -> None:
        policy, device = models[0], models[0].device
        self.places = {tuple(prompt): at for at, prompt in enumerate(prompts)}
        self.readers: list[Reader] = []
        encoded = None
        for model in models:
            if policy.anatomy.encoder and not (encoded and policy.fast_paths.frozen_encoder):
                encoded = encode(model, prompts, pass_tokens)
            cache = build_prompt_cache(policy.model.config, policy.depth)
            self.readers.append(Reader(model, encoded, cache))

        known = [policy.context(prompt)[:-1] for prompt in prompts]
        # Even with nothing to read, a pass makes the keys and values of cross-attention.
        width = max(*map(len, known), 1 if encoded else LEAST_COLUMNS)
        ids = on_device([[0] * (width - len(row)) + row for row in known], device)
        starts = on_device([[width - len(row)] for row in known], device)
        totals = on_device([len(prompt) + new_tokens for prompt in prompts], device)
        positions = torch.arange(width, device=device) - starts
        mask, positions = (positions >= 0).long(), positions.clamp(min=0)

        most = pass_tokens // len(prompts) if policy.fast_paths.chunked_prefill else width
        first = self._restore(pasts, [width - len(row) for row in known]) if pasts else 0
        edges = [*range(first, max(width - 1, first + 1), max(most, LEAST_COLUMNS)), width]
        frozen = []
        for start, end in pairwise(edges):
            window = Window(ids[:, start:end], mask[:, :end], positions[:, start:end], totals)
            if (hidden := read_window(self.readers, window)[1]) is not None:
                frozen.append(hidden)
        self.frozen = torch.cat(frozen, 1) if frozen else None  # the frozen blocks' output

    def _restore(self, pasts: Sequence[Past], starts: list[int]) -> int:
        """Fill the caches with the columns that every row has, and return their number."""
        end = min(start + past.length for start, past in zip(starts, pasts, strict=True))

        def join(rows: Sequence[Tensor]) -> Tensor:
            joined = rows[0].new_zeros(len(rows), rows[0].shape[0], end, *rows[0].shape[2:])
            for own, row, start in zip(joined, rows, starts, strict=True):
                own[:, start:] = row[:, : max(end - start, 0)]
            return joined

        for reader, *by_row in zip(self.readers, *(past.tensors for past in pasts), strict=True):
            for layer, *parts in zip(reader.cache.layers, *by_row, strict=True):
                if parts[0]:
                    layer.update(*map(join, zip(*parts, strict=True)))
        return end


def encode(model: LanguageModel, prompts: list[Ids], pass_tokens: int) -> Encoded:
    states: dict[int, Tensor] = {}
    for batch in token_batches(list(map(len, prompts)), pass_tokens):
        encoded = model.encode([prompts[at] for at in batch])
        states |= {
            at: own[: len(prompts[at])] for own, at in zip(encoded.states, batch, strict=True)
        }
    return Encoded.of([states[at] for at in range(len(prompts))])
