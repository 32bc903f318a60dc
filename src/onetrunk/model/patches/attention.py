"""Calling attention with less work: within each row of a pack, and in ways that suit a CPU."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from math import inf
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onetrunk.core.ops.batching import Bucket, Pack, continuation_mask
from onetrunk.core.ops.transfer import on_device
from onetrunk.model.patches.libraries import OwnMask, accepting_own_masks, building_own_masks
from onetrunk.model.patches.reroute import Function, reroute

# The kernel skips later keys only in blocks of 512, which is enough beyond these lengths.
_WORTH_HALVING = range(256, 1025)
_LEAST_TILE, _MOST_TILES = 80, 4  # queries, and tiles, beyond which the calls cost what they save


@contextmanager
def attend_by_row(attentions: Iterable[nn.Module], pack: Pack) -> Iterator[None]:
    """Keep these attention modules to each token's own row and prefix, for a pass over the pack."""

    def route(forward: Function, *args: Any, **kwargs: Any) -> Any:
        with accepting_own_masks():  # in each call, since a checkpointed block runs again later
            return forward(*args, **kwargs)

    with building_own_masks(partial(_BucketMasks, pack)), reroute(dict.fromkeys(attentions, route)):
        yield


class _BucketMasks(OwnMask):
    """The model's own mask for each bucket, in place of one as large as the square of the pack."""

    def __init__(self, pack: Pack, build: Function, **options: Any) -> None:
        self._pack = pack
        self._masks = [_build_mask(bucket, pack.device, build, options) for bucket in pack.buckets]

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Allow a slice of the whole, which Gemma 4 takes for the blocks that share keys."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise IndexError("a pack has no mask to take a part of")
        return self

    def attend(self, function: Function, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        module, query, key, value, *_ = args
        pack, outputs = self._pack, []
        if key.shape[2] != pack.known + pack.tokens:
            raise TypeError("the model attends to keys that belong to no token")
        kwargs = {k: v for k, v in kwargs.items() if k not in ("attention_mask", "position_ids")}
        # Torch would convert a mask in every layer, and keep each copy for the backward pass.
        self._masks = [_to_additive(mask, value) for mask in self._masks]
        own = [(len(bucket.rows), bucket.width) for bucket in pack.buckets]
        seen = [(len(bucket.rows), bucket.keys) for bucket in pack.buckets]
        for inputs in zip(
            _regroup(query, pack.queries, own),
            _regroup(key, pack.keys, seen),
            _regroup(value, pack.keys, seen),
            self._masks,
            strict=True,
        ):
            tiles = [function(module, *tile, *args[5:], **kwargs)[0] for tile in _tile(*inputs)]
            outputs.append((torch.cat(tiles, 1) if tiles[1:] else tiles[0]).flatten(0, 1))
        joined = torch.cat(outputs) if outputs[1:] else outputs[0]
        joined = joined if pack.outputs is None else joined.index_select(0, pack.outputs)
        return joined[None], None


def _build_mask(
    bucket: Bucket, device: torch.device, build: Function, options: dict[str, Any]
) -> Tensor | None:
    """Build a bucket's mask by the model's rule, such as a window, at each row's own positions."""
    before, rule = max(bucket.before), options["mask_function"]
    own: dict[str, Any] = {"q_length": bucket.width, "kv_length": bucket.keys, "q_offset": before}
    own |= {"kv_offset": 0, "batch_size": 1, "attention_mask": None}
    if min(bucket.before) < before:
        shifts = on_device([before - length for length in bucket.before], device)

        def shifted(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return rule(row * 0, head, query - shifts[row], key - shifts[row])

        padding = continuation_mask(bucket.before, [bucket.width] * len(shifts), device)
        own |= {"batch_size": len(shifts), "mask_function": shifted}
        own["attention_mask"] = padding.to(torch.bool)
    return build(**options | own)


def _to_additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None or mask.is_floating_point():
        return mask
    return like.new_full(mask.shape, -inf).masked_fill_(mask, 0)


def _regroup(
    packed: Annotated[Tensor, "1 H L D"], places: Tensor | None, shapes: Sequence[tuple[int, int]]
) -> list[Annotated[Tensor, "B H L D"]]:
    tokens = packed.squeeze(0).transpose(0, 1)
    tokens = tokens if places is None else tokens.index_select(0, places)
    parts = tokens.split([rows * width for rows, width in shapes]) if shapes[1:] else [tokens]
    return [p.unflatten(0, shape).transpose(1, 2) for p, shape in zip(parts, shapes, strict=True)]


def _tile(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Iterator[tuple[Any, ...]]:
    """Split a CPU's queries so that early ones skip late keys, which a mask would only hide."""
    count = min(query.shape[2] // _LEAST_TILE, _MOST_TILES)
    if mask is None or count < 2 or not query.is_cpu:
        yield query, key, value, mask
        return
    end = key.shape[2] - query.shape[2]
    for queries, masks in zip(query.chunk(count, 2), mask.chunk(count, 2), strict=True):
        end += queries.shape[2]
        yield queries, key[:, :, :end], value[:, :, :end], masks[..., :end]


def speed_up_attention(
    attentions: Iterable[tuple[nn.Module, Mapping[int, int]]],
) -> AbstractContextManager[None]:
    """Speed up a CPU's attention modules, each with the first position read at each length."""

    def route(firsts: Mapping[int, int], forward: Function, *args: Any, **kwargs: Any) -> Any:
        with _Rewriting(firsts):
            return forward(*args, **kwargs)

    return reroute({module: partial(route, firsts) for module, firsts in attentions})


class _Rewriting(TorchFunctionMode):
    def __init__(self, firsts: Mapping[int, int]) -> None:
        super().__init__()
        self._firsts = firsts

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) == 3:
            length, mask = args[0].shape[2], kwargs.get("attn_mask")
            if kwargs.get("is_causal") and length == args[1].shape[2] and length in _WORTH_HALVING:
                return _attend_in_halves(args, kwargs, self._firsts.get(length, 0))
            if mask is not None and mask.requires_grad and not kwargs.get("enable_gqa"):
                return _attend_with_bias(args, mask, kwargs.get("scale"))
        return function(*args, **kwargs)


def _attend_in_halves(inputs: tuple[Tensor, ...], options: dict[str, Any], first: int) -> Tensor:
    query, key, value = inputs
    length = query.shape[2]
    middle = max(first, length // 2)
    early, late = query.split([middle, length - middle], 2)
    mask = query.new_full((length - middle, length), -inf).triu_(middle + 1)
    masked: dict[str, Any] = options | {"attn_mask": mask, "is_causal": False}
    late = F.scaled_dot_product_attention(late, key, value, **masked)
    if first == middle:
        early = late.new_zeros(*early.shape[:3], late.shape[3])
    else:
        early = F.scaled_dot_product_attention(
            early, key[:, :, :middle], value[:, :, :middle], **options
        )
    # In the order in which the output projection reads it.
    return torch.cat([early.transpose(1, 2), late.transpose(1, 2)], 1).transpose(1, 2)


def _attend_with_bias(inputs: tuple[Tensor, ...], bias: Tensor, scale: float | None) -> Tensor:
    """Attend with a learned bias, without the three extra passes of torch's fallback."""
    query, key, value = (tensor.float() for tensor in inputs)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    with torch.autocast("cpu", enabled=False):
        scores = (query if scale == 1 else query * scale) @ key.mT
        return (scores.add_(bias).softmax(-1) @ value).to(inputs[2].dtype)
