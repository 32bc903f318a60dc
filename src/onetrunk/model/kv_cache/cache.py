"""A key-value cache that is allocated once, with a slot for each row that is being decoded.

In a slot, the prompt ends at a column that all slots have in common, and the response follows.
"""

import inspect
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    LinearAttentionLayer,
)

from onetrunk.core.ops.transfer import on_device
from onetrunk.model.kv_cache.shared_keys import Groups, Shared

_ATTENTION = (DynamicLayer, DynamicSlidingWindowLayer)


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


class Copies(NamedTuple):
    """Rows to copy: `targets[i]` gets `sources[i]`."""

    targets: Tensor
    sources: Tensor

    @classmethod
    def of(cls, sources: dict[int, int], device: torch.device) -> Self:
        return cls(*on_device([list(sources), list(sources.values())], device))


@dataclass
class Layout:
    """The sizes of a cache, and the part of it that the next pass sees. Its layers share this."""

    slots: int
    prompt_slots: int
    prompt_width: int  # in the decoder
    encoder_width: int
    new_tokens: int
    is_static: bool  # a CUDA graph will replay the pass
    positions: Tensor  # where each row of the pass writes, counted from the prompt's end
    columns: Tensor  # and from the slot's start
    offset: int | Tensor = 0  # the same for transformers: one number, unless the rows differ
    first: int = 0  # the lowest of the columns
    start: int = 0  # of the columns that the pass reads
    end: int = 0
    groups: Groups | None = None


class Store:
    """Tensors of the form [rows, heads, columns, width], allocated when the first rows come.

    Masked columns are still multiplied by their weight of 0, so those never written hold zeros.
    """

    def __init__(self, rows: int, columns: int) -> None:
        self._rows, self._columns = rows, columns
        self.tensors: list[Tensor] = []

    def allocate(self, like: Sequence[Tensor]) -> None:
        # Rotated keys can be fp32 where the values are not, and attention rounds them too.
        self.tensors = self.tensors or [
            like[-1].new_zeros(self._rows, new.shape[1], self._columns, *new.shape[3:])
            for new in like
        ]

    def put(self, parts: Sequence[Tensor], copies: Copies, end: int) -> None:
        """Copy rows in, so that they end at this column. What would come before 0 is padding."""
        self.allocate(parts)
        for own, new in zip(self.tensors, parts, strict=True):
            width = min(new.shape[2], end)
            rows = new[copies.sources, :, new.shape[2] - width :]
            own[copies.targets, :, end - width : end] = rows.to(own.dtype)

    def write(self, parts: Sequence[Tensor], columns: Tensor) -> None:
        """Write one column of each of the first rows."""
        for own, new in zip(self.tensors, parts, strict=True):
            index = columns.view(-1, *[1] * (new.ndim - 1)).expand_as(new)
            own.scatter_(2, index, new.to(own.dtype))

    def move(self, copies: Copies, end: int | None = None, start: int = 0) -> None:
        for own in self.tensors if len(copies.targets) else ():
            own[copies.targets, :, start:end] = own[copies.sources, :, start:end]

    def show(self, rows: int, start: int = 0, end: int | None = None) -> list[Tensor]:
        return [own[:rows, :, start:end] for own in self.tensors]


class _SlotLayer(DynamicLayer):
    """Self-attention, where each slot holds its own prompt."""

    def __init__(self, layout: Layout, window: int | None = None) -> None:
        super().__init__()
        self._layout = layout
        self._own = Store(layout.slots, layout.prompt_width + layout.new_tokens)
        self.is_initialized, self.is_compileable = True, layout.is_static
        # A window's mask is enough for the result. Where shapes may change, less is read too.
        self.is_sliding, self.sliding_window = bool(window and not layout.is_static), window or 0

    def put(self, read: Sequence[Tensor], slots: Copies, prompts: Copies) -> None:
        self._own.put(read, slots, self._layout.prompt_width)

    def move(self, slots: Copies, prompts: Copies) -> None:
        self._own.move(slots, self._layout.end, self._layout.start)

    def copy(self, slot: int, columns: slice) -> list[Tensor]:
        return [own[slot, :, columns].clone() for own in self._own.tensors]

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        self._own.write((key_states, value_states), self._layout.columns)
        return self._own.show(len(key_states), self._start, self._layout.end)

    def get_seq_length(self) -> Any:
        return self._layout.offset

    def get_mask_sizes(self, *_args: Any) -> tuple[int, int]:
        return self._layout.end - self._start, self._start

    def get_max_length(self) -> int:
        return self._layout.end if self._layout.is_static else -1

    @property
    def _start(self) -> int:
        layout = self._layout
        return max(layout.first + 1 - self.sliding_window if self.is_sliding else 0, layout.start)


class _SharingLayer(_SlotLayer):
    """Self-attention, where each prompt is held once and a slot holds only the response."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._prompts = Store(layout.prompt_slots, layout.prompt_width)
        self._own = Store(layout.slots, layout.new_tokens)

    def put(self, read: Sequence[Tensor], slots: Copies, prompts: Copies) -> None:
        self._prompts.put(read, prompts, self._layout.prompt_width)
        self._own.allocate(read)

    def move(self, slots: Copies, prompts: Copies) -> None:
        self._prompts.move(prompts)
        self._own.move(slots, self._layout.end - self._layout.prompt_width)

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        layout, groups = self._layout, self._layout.groups
        assert groups is not None
        self._own.write((key_states, value_states), layout.positions)
        prompts = self._prompts.show(len(groups.rows))
        own = self._own.show(len(key_states), end=layout.end - layout.prompt_width)
        return [Shared(*parts, groups) for parts in zip(prompts, own, strict=True)]


class _CrossLayer(DynamicLayer):
    """Cross-attention, whose keys and values models read directly."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._prompts = Store(layout.prompt_slots or layout.slots, layout.encoder_width)
        self.is_initialized = True

    def put(self, read: Sequence[Tensor], slots: Copies, prompts: Copies) -> None:
        self._prompts.put(read, prompts, read[0].shape[2])

    def move(self, slots: Copies, prompts: Copies) -> None:
        self._prompts.move(prompts)

    def get_seq_length(self) -> int:
        return self._layout.encoder_width

    def _show(self, part: int) -> Tensor | Shared:
        held, groups = self._prompts.tensors[part], self._layout.groups
        if groups is None:
            return held[: len(self._layout.columns)]
        return Shared(held[: len(groups.rows)], None, groups)

    keys: Any = property(lambda self: self._show(0))
    values: Any = property(lambda self: self._show(1))


class SlotCache:
    """Takes in prompts that were read elsewhere, and hands the model a cache of its own type."""

    def __init__(self, read: Cache, layout: Layout, config: Any) -> None:
        own = copy(_of_decoder(read))
        kinds = [*DynamicCache(config=config).layers, *[None] * len(own.layers)]
        own.layers = [_make_layer(*pair, layout) for pair in zip(own.layers, kinds, strict=False)]
        self.cache: Cache = own
        if isinstance(read, EncoderDecoderCache):
            cross = copy(read.cross_attention_cache)
            cross.layers = [_CrossLayer(layout) for _ in cross.layers]
            self.cache = EncoderDecoderCache(own, cross)

    def put(self, read: Cache, slots: Copies, prompts: Copies, num_rows: int) -> None:
        """Copy prompts into their slots. Passes then run on the first `num_rows`."""
        for own, new in zip(_layers(self.cache), _layers(read), strict=True):
            if isinstance(own, _SlotLayer | _CrossLayer):
                if new.is_initialized:  # not so in a block that was skipped or reads another's
                    own.put((new.keys, new.values), slots, prompts)
            elif type(own) is LinearAttentionLayer:
                _put_recurrent(own, new, slots, num_rows)
            else:  # it was read for all the rows at once
                own.reorder_cache(slots.sources)

    def copy(self, slot: int, columns: slice) -> list[list[Tensor]] | None:
        """Copy each layer's keys and values. A recurrent state cannot go back to a column."""
        layers = _layers(self.cache)
        if not all(isinstance(layer, _SlotLayer) or _is_empty(layer) for layer in layers):
            return None
        return [[] if _is_empty(layer) else layer.copy(slot, columns) for layer in layers]

    def keep(self, kept: Tensor, slots: Copies, prompts: Copies) -> None:
        """Keep some slots. The copies make that selection in place."""
        for layer in _layers(self.cache):
            if isinstance(layer, _SlotLayer | _CrossLayer):
                layer.move(slots, prompts)
            else:
                layer.reorder_cache(kept)


def _make_layer(read: Any, kind: Any, layout: Layout) -> Any:
    if type(read) is LinearAttentionLayer:
        vars(own := copy(read)).update(tree_map_only(Tensor, Tensor.clone, vars(read)))
        return own
    if type(read) is not DynamicLayer:
        return read
    if layout.prompt_slots and not layout.encoder_width:
        return _SharingLayer(layout)
    return _SlotLayer(layout, getattr(kind, "sliding_window", None))


def _put_recurrent(own: Any, new: Any, slots: Copies, num_rows: int) -> None:
    def list_states(layer: Any) -> list[Tensor]:
        states = *layer.conv_states.values(), *layer.recurrent_states.values()
        return [state for state in states if state is not None]

    if (states := list_states(own)) and len(states[0]) != num_rows:
        own.reorder_cache(torch.arange(num_rows, device=states[0].device) % len(states[0]))
    for state, read in zip(list_states(own), list_states(new), strict=True):
        state[slots.targets] = read[slots.sources]


def has_slots(config: Any) -> bool:
    """Return whether rows can enter this model's cache one at a time, and stay in place there."""
    return all(
        type(layer) in (*_ATTENTION, LinearAttentionLayer) or _is_empty(layer)
        for layer in DynamicCache(config=config).layers
    )


def build_prompt_cache(config: Any, blocks: int) -> Cache:
    """Build a cache for reading prompts, in which a sliding window keeps all its positions."""
    cache = DynamicCache(config=config)
    cache.layers = [DynamicLayer() if type(own) in _ATTENTION else own for own in cache.layers]
    if not config.is_encoder_decoder:
        return cache
    # T5's config gives the encoder's depth, which can be less than the decoder's.
    cache.layers += [DynamicLayer() for _ in range(blocks - len(cache.layers))]
    cross = DynamicCache(config=config)
    cross.layers = [DynamicLayer() for _ in cache.layers]
    return EncoderDecoderCache(cache, cross)


def advance_skipped(cache: Cache, layers: range, hidden: Tensor) -> None:
    """Advance the length of skipped layers, since models read the position from them."""
    blank = hidden.new_zeros(len(hidden), 1, hidden.shape[1], 1)
    for layer in _of_decoder(cache).layers[layers.start : layers.stop]:
        if not (_is_empty(layer) or isinstance(layer, _SlotLayer)):
            layer.update(blank, blank)  # type: ignore[union-attr]


def _is_empty(layer: Any) -> bool:
    """Recognise a layer that reuses another's keys. Older transformers lacks the class."""
    return type(layer).__name__ == "DummyLayer"


def _of_decoder(cache: Cache) -> Cache:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def _layers(cache: Cache) -> list[Any]:
    cross = cache.cross_attention_cache.layers if isinstance(cache, EncoderDecoderCache) else []
    return [*_of_decoder(cache).layers, *cross]
