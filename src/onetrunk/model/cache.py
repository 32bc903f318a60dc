"""A key-value cache that is allocated once, at the size of the request."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from onetrunk.model.cache_layers import PromptLayer, RowChange, SharingLayer, SizedLayer
from onetrunk.model.shared_keys import Groups, accept_shared_keys


def sized_cache(
    config: Any, blocks: int, rows: int, capacity: int, slides: bool, prompts: int
) -> Cache:
    """Room for so many positions. Recurrent layers keep their own kind.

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
    """That of a block which reads another's keys. Older transformers lacks the class."""
    return type(layer).__name__ == "DummyLayer"


def make_static(cache: Cache, cursor: Tensor) -> None:
    """The cursor counts from the end of any shared prompts."""
    if not is_sized(cache):
        raise TypeError("a layer of this model keeps a state of its own kind")
    own: Any = _of_decoder(cache)
    own.layers = [layer if _is_empty(layer) else layer.static(cursor) for layer in own.layers]


def share_prompts(cache: Cache, groups: Groups, room: int) -> None:
    """Its rows stay as the prompts of `groups`, whose rows get room for so many more positions."""
    accept_shared_keys()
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


def pass_over(cache: Cache, layers: range, hidden: Tensor) -> None:
    """Counts positions in layers that did not run, since models ask those for the length so far."""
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
