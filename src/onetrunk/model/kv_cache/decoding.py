"""Incremental decoding with a KV cache, and a static form of it for CUDA graphs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from onetrunk.core.ops.batching import compact, pad, token_batches
from onetrunk.core.ops.transfer import on_device, take_rows
from onetrunk.core.types import FrozenStates, Ids
from onetrunk.model.kv_cache.cache import (
    RowChange,
    advance_skipped,
    build_cache,
    change_rows,
    is_sized,
    make_static,
    regroup,
    share_prompts,
)
from onetrunk.model.kv_cache.shared_keys import Groups
from onetrunk.model.network.language_model import Encoded, LanguageModel, States
from onetrunk.model.patches.libraries import accepting_shared_keys
from onetrunk.model.patches.reroute import hidden_in, record_outputs, skip_blocks


@dataclass
class _Reader:
    """A model with its encoder output and KV cache for the batch."""

    model: LanguageModel
    encoded: Encoded | None
    cache: Cache | None


class Window(NamedTuple):
    """What one pass reads: some columns of the batch's first rows."""

    ids: Tensor
    mask: Tensor  # of the earlier columns too
    positions: Tensor
    columns: Tensor


class Decoding:
    """The state of a batch that is being decoded. Alternate `next_states` with `append`.

    Each distinct prompt is read once, `pass_tokens` at a time, so that a large batch costs only
    its cache. With `record`, frozen work is kept for later. Up to `sharers` rows of one prompt have
    a single copy of it in the cache.
    """

    # Set by the first `next_states`, since the encoder must run inside the network's forward pass.
    _ids: Tensor
    _mask: Tensor
    _places: Tensor  # the active rows
    _seen: int  # the columns that are in the caches
    _shares_context: bool  # the shared prompts are the decoder's own first columns

    _is_static = False

    def __init__(
        self,
        prompts: list[Ids],
        max_new_tokens: int,
        pass_tokens: int,
        record: bool,
        sharers: int = 1,
    ) -> None:
        self._prompts = prompts
        self._max_new_tokens = max_new_tokens
        self._pass_tokens = pass_tokens
        self._record = record
        # Where each row gets a copy, one reading serves any number.
        self._origins = _origins(prompts, sharers if sharers > 1 else len(prompts))
        self._active = sorted(set(self._origins))  # until the prompts have been read
        # The origins of the prompts that the cache holds once. None: each row has its own copy.
        self._shared = self._active if sharers > 1 and len(self._active) < len(prompts) else None
        self._readers: list[_Reader] = []
        self._encoder_states: dict[int, Tensor] = {}
        self._block_states: Tensor | None = None

    def next_states(self, model: LanguageModel, *twins: LanguageModel) -> list[States]:
        """Compute the states that predict the next tokens, for the model and each twin."""
        if is_first := not self._readers:
            self._start(model, twins)
        if model.fast_paths.kv_cache:
            for window in self._unread_windows():
                read = self._read(window)
            states = [own[:, -1] for own in read]
        else:
            states = [self._decode_without_cache(reader) for reader in self._readers]
        has_copies = is_first and len(self._active) < len(self._prompts)
        return self._spread(states) if has_copies else states

    def keep_rows(self, keep: list[int]) -> None:
        """Keep these rows, in this order. One may come twice if the batch does not grow."""
        if keep == list(range(len(self._active))):
            return
        origins = [self._origins[row] for row in self._active]
        # Beams of one prompt change places all the time, and what the encoder made can stay.
        self._change(keep, [at if origins[at] == origins[r] else r for at, r in enumerate(keep)])
        self._activate([self._active[row] for row in keep])
        if self._shared is not None:
            self._regroup(self._shared)

    def append(self, tokens: Tensor) -> None:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = F.pad(self._mask, (0, 1), value=1)

    def frozen_states(self, row: int, response_length: int) -> FrozenStates:
        """Copy out a row's frozen states without padding, so that the buffer can be freed."""
        blocks = None
        if self._block_states is not None:
            end = self._context_width + response_length - 1
            blocks = self._block_states[row, self._padding[row] : end].clone()
        return FrozenStates(self._encoder_states.get(row), blocks)

    def _unread_windows(self) -> Iterator[Window]:
        while self._seen < self._ids.shape[1]:
            rows, end = self._ids.shape
            if end - self._seen > 1 and self._readers[0].model.fast_paths.chunked_prefill:
                rows, end = self._next_piece()
            start, self._seen = self._seen, end
            mask = self._mask[:rows, :end]
            positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, start:]
            columns = torch.arange(start, end, device=mask.device)
            yield Window(self._ids[:rows, start:end], mask, positions, columns)

    def _next_piece(self) -> tuple[int, int]:
        """Choose the next prefill chunk's row count and end column, skipping most padding."""
        count, width = self._ids.shape
        cache = self._readers[0].cache
        begins = [self._padding[row] for row in self._active]
        for rows in range(1 if cache is not None and is_sized(cache) else count, count + 1):
            end = min(self._seen + max(self._pass_tokens // rows, 1), width)
            next_begin = min(begins[rows:], default=width)
            # Stopping just before the next row begins is better than a shorter piece with it.
            if next_begin > self._seen + self._pass_tokens // (rows + 1) or rows == count:
                break
        return rows, min(end, next_begin)

    def _spread(self, states: list[States]) -> list[States]:
        """Expand the batch from one row for each distinct prompt to all the rows."""
        places = {row: at for at, row in enumerate(self._active)}
        keep = [places[origin] for origin in self._origins]
        if self._shared is not None:
            groups = Groups.of(keep, self._ids.device)
            for cache in self._caches:
                share_prompts(cache, groups, self._max_new_tokens - 1)
        self._change(keep, keep)
        self._activate(list(range(len(self._prompts))))
        if self._block_states is not None:
            read = self._block_states[:, : self._seen]
            read.copy_(take_rows(read, self._origins))
        return [take_rows(own, keep) for own in states]

    def _regroup(self, held: list[int]) -> None:
        """Drop the shared prompts that have no active row left."""
        origins, device = [self._origins[row] for row in self._active], self._ids.device
        wanted = set(origins)
        keep = compact([origin in wanted for origin in held])
        self._shared = [held[at] for at in keep]
        places = {origin: at for at, origin in enumerate(self._shared)}
        groups = Groups.of([places[origin] for origin in origins], device)
        for cache in self._caches:
            regroup(cache, RowChange.of(keep, device), groups)

    @property
    def _caches(self) -> list[Cache]:
        return [reader.cache for reader in self._readers if reader.cache is not None]

    def _activate(self, rows: list[int]) -> None:
        self._active, self._places = rows, on_device(rows, self._ids.device)
        totals = (len(self._prompts[row]) + self._max_new_tokens for row in rows)
        self._totals = self._long_rope.lengths(totals, self._ids.device)

    def _change(self, keep: list[int], sources: list[int]) -> None:
        change = RowChange.of(keep, self._ids.device)
        encoder_change = RowChange.of(sources, self._ids.device)
        self._ids, self._mask = self._ids[change.kept], self._mask[change.kept]
        for reader in self._readers:
            if reader.encoded is not None and sources != list(range(len(self._active))):
                reader.encoded = self._select_encoded(encoder_change.kept, reader.encoded)
            if reader.cache is not None:
                change_rows(reader.cache, change, encoder_change)

    def _select_encoded(self, rows: Tensor, encoded: Encoded) -> Encoded:
        if self._shared is None:
            return Encoded(encoded.states[rows], encoded.mask[rows])
        # With their keys and values in the cache, only the shape of the states is read.
        return Encoded(encoded.states[:1].expand(len(rows), -1, -1), encoded.mask[rows])

    def _start(self, model: LanguageModel, twins: Sequence[LanguageModel]) -> None:
        contexts = [model.context(prompt) for prompt in self._prompts]
        self._ids, self._mask = pad([contexts[row] for row in self._active], model.device, "left")
        self._context_width = self._ids.shape[1]
        self._padding = [self._context_width - len(context) for context in contexts]
        self._capacity = self._context_width + self._max_new_tokens - 1  # the last is never read
        self._seen, self._long_rope = 0, model.long_rope
        self._shares_context = self._shared is not None and not model.anatomy.encoder
        self._activate(self._active)
        encoded = None
        for reading in (model, *twins):
            if model.anatomy.encoder and not (encoded and model.fast_paths.frozen_encoder):
                encoded = self._encode(reading)
            self._readers.append(_Reader(reading, encoded, self._new_cache(model)))

    def _new_cache(self, model: LanguageModel) -> Cache | None:
        if not model.fast_paths.kv_cache:
            return None
        prompts = len(self._shared or self._prompts)
        rows, capacity = len(self._prompts), self._capacity
        if self._shares_context:
            rows, capacity = prompts, self._context_width
        slides = not (self._shares_context or self._is_static)
        return build_cache(model.model.config, model.depth, rows, capacity, slides, prompts)

    def _encode(self, model: LanguageModel) -> Encoded:
        lengths = [len(self._prompts[row]) for row in self._active]
        states: dict[int, Tensor] = {}
        for batch in token_batches(lengths, self._pass_tokens):
            encoded = model.encode([self._prompts[self._active[at]] for at in batch])
            for own, at in zip(encoded.states, batch, strict=True):
                states[self._active[at]] = own[: lengths[at]]
        if self._record and model.fast_paths.frozen_encoder:
            self._encoder_states = {row: states[origin] for row, origin in enumerate(self._origins)}
        return Encoded.of([states[row] for row in self._active])

    def _read(self, window: Window) -> list[States]:
        """Run the window through every model, filling their caches."""
        first, *twins = self._readers
        model, frozen = first.model, first.model.fast_paths.frozen_blocks
        if not frozen:
            return list(map(self._decode, self._readers, repeat(window)))

        last_frozen = model.model.get_submodule(f"{model.anatomy.blocks}.{frozen[-1]}")
        with record_outputs(last_frozen) as outputs:
            states = [self._decode(first, window)]
        hidden = hidden_in(outputs[0])
        if self._record:
            self._keep(hidden, window.columns)
        return states + [self._decode_above(hidden, twin, window) for twin in twins]

    def _keep(self, hidden: Tensor, columns: Tensor) -> None:
        if self._block_states is None:
            shape = len(self._prompts), self._capacity, *hidden.shape[2:]
            self._block_states = hidden.new_empty(shape)
        self._block_states[self._places[: len(hidden), None], columns] = hidden

    def _decode(self, reader: _Reader, window: Window) -> States:
        rows, width = window.ids.shape
        options = reader.model.anatomy.caching.options(reader.cache, window.positions)
        sharing = nullcontext() if self._shared is None else accepting_shared_keys()
        by_row = reader.model.long_rope.by_row(self._totals)
        with sharing, by_row, reader.model.read_only_at([[width - 1]] * rows, width):
            return reader.model.decode(window.ids, window.mask, reader.encoded, **options)

    def _decode_above(self, hidden: Tensor, twin: _Reader, window: Window) -> States:
        """Run a twin, reusing the policy's output of the frozen blocks."""
        model, frozen = twin.model, twin.model.fast_paths.frozen_blocks
        if not model.fast_paths.twin_decoding:
            return self._decode(twin, window)
        with skip_blocks(model.model, model.anatomy, frozen, hidden):
            states = self._decode(twin, window)
        assert twin.cache is not None
        advance_skipped(twin.cache, frozen, hidden)
        return states

    def _decode_without_cache(self, reader: _Reader) -> States:
        """Run each whole row again, shifted left so that padding comes last."""
        width, device = self._ids.shape[1], self._ids.device
        lengths = self._mask.sum(-1)
        columns = torch.arange(width, device=device) - lengths[:, None]
        ids = self._ids.gather(1, columns % width)
        with reader.model.long_rope.by_row(self._totals):
            states = reader.model.decode(ids, torch.ones_like(ids), reader.encoded, use_cache=False)
        return states[torch.arange(len(ids), device=device), lengths - 1]


def _origins(prompts: list[Ids], most: int) -> list[int]:
    """Map each row to the row that prefills its prompt, for at most `most` rows each."""
    firsts: dict[tuple[tuple[int, ...], int], int] = {}
    seen: Counter[tuple[int, ...]] = Counter()
    origins = []
    for row, prompt in enumerate(map(tuple, prompts)):
        origins.append(firsts.setdefault((prompt, seen[prompt] // most), row))
        seen[prompt] += 1
    return origins


class StaticDecoding(Decoding):
    """Decoding whose steps keep their shapes and work in place, as a CUDA graph needs.

    That holds from one `keep_rows` to the next.
    """

    _is_static = True
    _cursors: Tensor | None = None  # the last token's column, and its place in a row's own cache

    def append(self, tokens: Tensor) -> None:
        if self._cursors is None:
            self._cursors = self._fix_shapes()
        self._cursors.add_(1)
        self._mask.index_fill_(1, self._cursors[:1], 1)
        self._ids.copy_(tokens[:, None])

    def _unread_windows(self) -> Iterator[Window]:
        if self._cursors is None:
            yield from super()._unread_windows()
        else:
            positions = self._mask.sum(-1, keepdim=True) - 1
            yield Window(self._ids, self._mask, positions, self._cursors[:1])

    def _fix_shapes(self) -> Tensor:
        last = self._seen - 1
        cursors = on_device([last, -1 if self._shares_context else last], self._ids.device)
        self._ids = self._ids[:, -1:].clone()
        self._mask = F.pad(self._mask, (0, self._capacity - self._seen))
        for reader in self._readers:
            assert reader.cache is not None
            make_static(reader.cache, cursors[1:])
            if reader.encoded is not None:  # as a plain tensor, which every tracer takes
                reader.encoded = reader.encoded._replace(mask=reader.encoded.mask.clone())
        return cursors
