"""A key-value cache that is allocated once, at the size of the request."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache


class RowChange(NamedTuple):
    """Another choice of rows, and the moves that make it in place."""

    kept: Tensor
    holes: Tensor
    fillers: Tensor

    @classmethod
    def keeping(cls, rows: list[int], device: torch.device) -> Self:
        holes = [at for at, row in enumerate(rows) if at != row]
        parts = (rows, holes, [rows[at] for at in holes])
        return cls(*(torch.tensor(part, dtype=torch.long, device=device) for part in parts))


class _SizedLayer(DynamicLayer):
    """Holds `capacity` positions, or else what it is first given, and shows the filled part."""

    def __init__(self, rows: int, capacity: int | None) -> None:
        super().__init__()
        self._rows = rows
        self._capacity = capacity
        self._buffers: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._buffers = [
                # Rotated keys can be fp32 where the values are not, and attention rounds them too.
                value_states.new_empty(
                    self._rows, new.shape[1], self._capacity or end, new.shape[3]
                )
                for new in (key_states, value_states)
            ]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[: len(new)].narrow(2, start, end - start).copy_(new)
        return self._show(len(key_states), end)

    def apply(self, change: RowChange) -> None:
        filled = self.get_seq_length()
        for buffer in self._buffers:
            buffer[change.holes, :, :filled] = buffer[change.fillers, :, :filled]
        self._show(len(change.kept), filled)

    def _show(self, rows: int, filled: int) -> tuple[Tensor, Tensor]:
        keys, values = (buffer[:rows, :, :filled] for buffer in self._buffers)
        self.keys, self.values = keys, values
        return keys, values


def sized_cache(config: Any, blocks: int, rows: int, capacity: int) -> Cache:
    """Room for so many positions. Sliding windows and recurrent layers keep their own kind."""
    cache = DynamicCache(config=config)
    cache.layers = [
        _SizedLayer(rows, capacity) if type(layer) is DynamicLayer else layer
        for layer in cache.layers
    ]
    if not config.is_encoder_decoder:
        return cache
    # T5's config gives the encoder's depth, which can be less than the decoder's.
    cache.layers += [_SizedLayer(rows, capacity) for _ in range(blocks - len(cache.layers))]
    cross = DynamicCache(config=config)
    cross.layers = [_SizedLayer(rows, None) for _ in cache.layers]
    return EncoderDecoderCache(cache, cross)


def pass_over(cache: Cache, layers: range, hidden: Tensor) -> None:
    """Counts positions in layers that did not run, since models ask those for the length so far."""
    own = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    blank = hidden.new_zeros(len(hidden), 1, hidden.shape[1], 1)
    for index in layers:
        own.update(blank, blank, index)


def change_rows(cache: Cache, change: RowChange, encoder_change: RowChange) -> None:
    if isinstance(cache, EncoderDecoderCache):
        _change_layers(cache.cross_attention_cache, encoder_change)
        cache = cache.self_attention_cache
    _change_layers(cache, change)


def _change_layers(cache: Cache, change: RowChange) -> None:
    for layer in cache.layers:
        if not isinstance(layer, _SizedLayer):
            layer.reorder_cache(change.kept)  # type: ignore[arg-type]
        elif layer.is_initialized:
            layer.apply(change)
