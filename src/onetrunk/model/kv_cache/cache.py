"""A key-value cache that is allocated once, at the size of the request."""

import inspect
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from onetrunk.core.ops.transfer import on_device
from onetrunk.model.kv_cache.shared_keys import Groups, Shared


class Caching(NamedTuple):
    """How a model's forward pass is told to go on from a cache."""

    keyword: str
    takes_positions: bool

    @classmethod
    def of(cls, model: Any) -> Self:
        arguments = inspect.signature(model.forward).parameters
        # transformers renamed this argument within version 5.
        keyword = "cache" if "cache" in arguments else "past_key_values"
        return cls(keyword, "position_ids" in arguments and not model.config.is_encoder_decoder)

    def options(self, cache: Cache | None, positions: Tensor | None = None) -> dict[str, Any]:
        placed = (
            {"position_ids": positions} if self.takes_positions and positions is not None else {}
        )
        return {self.keyword: cache, "use_cache": True, **placed}


class RowChange(NamedTuple):
    """A selection of the batch's rows, and the moves that make it in place."""

    kept: Tensor
    holes: Tensor
    fillers: Tensor

    @classmethod
    def of(cls, rows: list[int], device: torch.device) -> Self:
        holes = [at for at, row in enumerate(rows) if at != row]
        parts = (rows, holes, [rows[at] for at in holes])
        return cls(*(on_device(part, device) for part in parts))


class SizedLayer(DynamicLayer):
    """Holds `capacity` positions, or else what it is first given, and shows the filled part.

    Masked positions are still multiplied by their weight of 0, so those never written hold zeros.
    """

    keys: Tensor
    values: Tensor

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
            # Rotated keys can be fp32 where the values are not, and attention rounds them too.
            allocate = value_states.new_zeros if self._capacity else value_states.new_empty
            self._buffers = [
                allocate(self._rows, new.shape[1], self._capacity or end, new.shape[3])
                for new in (key_states, value_states)
            ]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[: len(new)].narrow(2, start, end - start).copy_(new)
        return self._show(len(key_states), end)

    def apply(self, change: RowChange) -> None:
        filled = super().get_seq_length()
        for buffer in self._buffers:
            buffer[change.holes, :, :filled] = buffer[change.fillers, :, :filled]
        self._show(len(change.kept), filled)

    def static(self, cursor: Tensor) -> "SizedLayer":
        return _StaticLayer(self, cursor) if self.is_initialized else self

    def _show(self, rows: int, filled: int) -> tuple[Tensor, Tensor]:
        keys, values = (buffer[:rows, :, :filled] for buffer in self._buffers)
        self.keys, self.values = keys, values
        return keys, values


class _StaticLayer(SizedLayer):
    """Shows all of another layer's room, and takes one token at a place that the device holds."""

    is_compileable = True

    def __init__(self, layer: SizedLayer, cursor: Tensor) -> None:
        super().__init__(layer._rows, layer._capacity)
        self.lazy_initialization(layer.keys, layer.values)
        self._buffers = layer._buffers
        self._cursor = cursor
        self._show(len(layer.keys), self._buffers[0].shape[2])

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        for known, new in ((self.keys, key_states), (self.values, value_states)):
            known.index_copy_(2, self._cursor, new.to(known.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._cursor[0]

    def get_mask_sizes(self, *_args: Any) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class PromptLayer(DynamicLayer):
    """Holds each prompt once. That is all of cross-attention, whose keys models read directly."""

    keys: Any
    values: Any

    def __init__(self, prompts: SizedLayer, groups: Groups) -> None:
        super().__init__()
        self.lazy_initialization(prompts.keys, prompts.values)
        self._prompts = prompts
        self._show(groups)

    def regroup(self, prompt_change: RowChange, groups: Groups) -> None:
        self._prompts.apply(prompt_change)
        self._show(groups)

    def apply(self, change: RowChange) -> None:
        """Nothing here is a row's own."""

    def get_seq_length(self) -> Any:
        return self._prompts.get_seq_length()

    def _show(self, groups: Groups) -> None:
        self.keys = Shared(self._prompts.keys, None, groups)
        self.values = Shared(self._prompts.values, None, groups)


class SharingLayer(PromptLayer):
    """Holds each prompt once, and each row's own keys and values after it."""

    def __init__(self, prompts: SizedLayer, groups: Groups, room: int) -> None:
        super().__init__(prompts, groups)
        self._own = SizedLayer(len(groups.prompts), room)
        self._own.update(prompts.keys[:, :, :0], prompts.values[:, :, :0])

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        keys, values = self._own.update(key_states, value_states)
        return self.keys._replace(own=keys), self.values._replace(own=values)

    def apply(self, change: RowChange) -> None:
        self._own.apply(change)

    def static(self, cursor: Tensor) -> Self:
        self._own, self.is_compileable = self._own.static(cursor), True
        return self

    def get_seq_length(self) -> Any:
        return super().get_seq_length() + self._own.get_seq_length()

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return super().get_seq_length() + self._own.get_mask_sizes(*args)[0], 0


def build_cache(
    config: Any, blocks: int, rows: int, capacity: int, slides: bool, prompts: int
) -> Cache:
    """Build a cache for `capacity` positions. Recurrent layers keep their own kind.

    So does a window that is too short for them, if it `slides`. Otherwise its mask is enough.
    Cross-attention has room for so many `prompts`.
    """

    def is_replaced(layer: Any) -> bool:
        if type(layer) is DynamicSlidingWindowLayer:
            return not slides or layer.sliding_window > capacity
        return type(layer) is DynamicLayer

    cache = DynamicCache(config=config)
    cache.layers = [
        SizedLayer(rows, capacity) if is_replaced(layer) else layer for layer in cache.layers
    ]
    if not config.is_encoder_decoder:
        return cache
    # T5's config gives the encoder's depth, which can be less than the decoder's.
    cache.layers += [SizedLayer(rows, capacity) for _ in range(blocks - len(cache.layers))]
    cross = DynamicCache(config=config)
    cross.layers = [SizedLayer(prompts, None) for _ in cache.layers]
    return EncoderDecoderCache(cache, cross)


def is_sized(cache: Cache) -> bool:
    """Whether no layer keeps a state of its own kind."""
    layers = _of_decoder(cache).layers
    return all(isinstance(layer, SizedLayer | SharingLayer) or _is_empty(layer) for layer in layers)


def _is_empty(layer: Any) -> bool:
    """Recognise a layer that reuses another's keys. Older transformers lacks the class."""
    return type(layer).__name__ == "DummyLayer"


def make_static(cache: Cache, cursor: Tensor) -> None:
    """Fix the cache's shapes for a CUDA graph. `cursor` counts from after shared prompts."""
    if not is_sized(cache):
        raise TypeError("a layer of this model keeps a state of its own kind")
    own: Any = _of_decoder(cache)
    own.layers = [layer if _is_empty(layer) else layer.static(cursor) for layer in own.layers]


def share_prompts(cache: Cache, groups: Groups, room: int) -> None:
    """Turn the cached rows into shared prompts, and give each row `room` more positions."""
    layers = _of_prompts(cache).layers
    for at, layer in enumerate(layers):
        if isinstance(layer, SizedLayer) and layer.is_initialized:
            is_cross = isinstance(cache, EncoderDecoderCache)
            layers[at] = (
                PromptLayer(layer, groups) if is_cross else SharingLayer(layer, groups, room)
            )


def regroup(cache: Cache, prompt_change: RowChange, groups: Groups) -> None:
    for layer in _of_prompts(cache).layers:
        if isinstance(layer, PromptLayer):
            layer.regroup(prompt_change, groups)


def advance_skipped(cache: Cache, layers: range, hidden: Tensor) -> None:
    """Advance the length of skipped layers, since models read the position from them."""
    blank = hidden.new_zeros(len(hidden), 1, hidden.shape[1], 1)
    for index in layers:
        if not _is_empty(_of_decoder(cache).layers[index]):
            _of_decoder(cache).update(blank, blank, index)


def _of_decoder(cache: Cache) -> Cache:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def _of_prompts(cache: Cache) -> Cache:
    return cache.cross_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def change_rows(cache: Cache, change: RowChange, encoder_change: RowChange) -> None:
    if isinstance(cache, EncoderDecoderCache):
        _change_layers(cache.cross_attention_cache, encoder_change)
    _change_layers(_of_decoder(cache), change)


def _change_layers(cache: Cache, change: RowChange) -> None:
    for layer in cache.layers:
        if not isinstance(layer, SizedLayer | PromptLayer):
            layer.reorder_cache(change.kept)  # type: ignore[arg-type]
        elif layer.is_initialized:
            layer.apply(change)
