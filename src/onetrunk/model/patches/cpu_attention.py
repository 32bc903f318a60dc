"""Calling torch's attention so that a CPU does less for the same result."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onetrunk.model.patches.reroute import Function, reroute

# The kernel skips later keys only in blocks of 512, which is enough beyond these lengths.
_WORTH_HALVING = range(256, 1025)


def speed_up_attention(attentions: Iterable[tuple[nn.Module, int]]) -> AbstractContextManager[None]:
    """Speed up these attention modules, each given with the first position that is read."""

    def route(first: int, forward: Function, *args: Any, **kwargs: Any) -> Any:
        with _Rewriting(first):
            return forward(*args, **kwargs)

    return reroute({module: partial(route, first) for module, first in attentions})


class _Rewriting(TorchFunctionMode):
    def __init__(self, first: int) -> None:
        super().__init__()
        self._first = first

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) == 3:
            length, mask = args[0].shape[2], kwargs.get("attn_mask")
            if kwargs.get("is_causal") and length == args[1].shape[2] and length in _WORTH_HALVING:
                return _attend_in_halves(args, kwargs, self._first)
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
