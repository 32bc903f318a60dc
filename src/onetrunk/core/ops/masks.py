"""Attention masks that transformers can ask about without waiting for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onetrunk.core.ops.transfer import on_device


def length_mask(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.arange(max(lengths), device=device) < on_device(lengths, device)[:, None]


def attention_mask(lengths: Sequence[int], device: torch.device) -> Tensor:
    """For rows that are padded on the right. It must not be changed in place."""
    return _Counted.of(length_mask(lengths, device).long(), sum(lengths))


def continuation_mask(before: Sequence[int], after: Sequence[int], device: torch.device) -> Tensor:
    """For prefixes that are padded on the left, and then rows that are padded on the right."""
    mask = torch.cat([length_mask(before, device).flip(-1), length_mask(after, device)], 1)
    return _Counted.of(mask.long(), sum(before) + sum(after))


class _Counted(Tensor):
    """Every pass asks whether its mask is full, since flash attention takes none.

    This one knows, also after a cast or a view. To any other operation it is a plain tensor.
    """

    ones: int

    @classmethod
    def of(cls, mask: Tensor, ones: int) -> "_Counted":
        counted = mask.as_subclass(cls)
        counted.ones = ones
        return counted

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in (Tensor.sum, Tensor.all) and len(args) == 1 and not kwargs:
                (mask,) = args
                answer = mask.ones if function is Tensor.sum else mask.ones == mask.numel()
                return torch.full((), answer, device="cpu")
            result = function(*args, **(kwargs or {}))
            keeps_values = function in (Tensor.to, Tensor.view) and isinstance(args[0], cls)
            return cls.of(result, args[0].ones) if keeps_values else result
