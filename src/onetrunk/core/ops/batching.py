"""Splitting work by length, padding it, and masking the padding."""

from bisect import bisect_right
from collections.abc import Sequence
from math import ceil
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import Ids

# One more pass costs about as much as this share of a full one.
_PADDING_SHARE = 1 / 8


def length_mask(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.arange(max(lengths), device=device) < on_device(lengths, device)[:, None]


def attention_mask(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Build the mask for right-padded rows. It must not be changed in place."""
    return _Counted.of(length_mask(lengths, device).long(), sum(lengths))


def continuation_mask(before: Sequence[int], after: Sequence[int], device: torch.device) -> Tensor:
    """Build the mask for left-padded prefixes followed by right-padded rows."""
    mask = torch.cat([length_mask(before, device).flip(-1), length_mask(after, device)], 1)
    return _Counted.of(mask.long(), sum(before) + sum(after))


class _Counted(Tensor):
    """A mask that knows its sum, so that checking for padding needs no device sync.

    The sum survives a cast or a view. To any other operation it is a plain tensor.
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


def token_batches(lengths: Sequence[int], budget: int, tight: bool = True) -> list[list[int]]:
    """Group indices by length, longest first, into batches of at most `budget` padded tokens.

    A sequence longer than the budget gets a batch of its own. With `tight`, a batch also ends
    where padding would cost more than another pass.
    """
    batches: list[list[int]] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batches:
            width = lengths[batches[-1][0]]
            padding += width - lengths[index]
            wasteful = tight and padding > budget * _PADDING_SHARE
            if width * (len(batches[-1]) + 1) <= budget and not wasteful:
                batches[-1].append(index)
                continue
        batches.append([index])
        padding = 0
    return batches


def cached_tokens(rows: int, prompt: int, response: int, sharers: int) -> int:
    """Count the tokens in the KV cache when `sharers` rows share one copy of a prompt."""
    return ceil(rows / sharers) * prompt + rows * response


def prompt_batches(
    prompts: Sequence[Ids], new_tokens: int, budget: int, sharers: int = 1
) -> list[list[int]]:
    """Batch prompts for decoding, keeping equal prompts together where they fit."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, prompt in enumerate(prompts):
        groups.setdefault(tuple(prompt), []).append(index)
    batches: list[list[int]] = []
    room = width = 0

    def size(rows: int) -> int:
        return cached_tokens(rows, width, new_tokens, sharers)

    for ids in sorted(groups, key=len, reverse=True):
        rows = groups[ids]
        while rows:
            if not batches or size(len(rows)) > room:
                batches.append([])
                room, width = budget, len(ids)
            count = max(bisect_right(range(1, len(rows) + 1), room, key=size), 1)
            batches[-1] += rows[:count]
            rows, room = rows[count:], room - size(count)
    return batches


def compact(stays: Sequence[bool]) -> list[int]:
    """Return the indices that stay, filling gaps from the end so that few rows move."""
    count = sum(stays)
    movers = (at for at in range(count, len(stays)) if stays[at])
    return [at if stays[at] else next(movers) for at in range(count)]


def pad(
    rows: Sequence[Ids],
    device: torch.device,
    side: Literal["left", "right"] = "right",
    filler: int = 0,
) -> tuple[Annotated[Tensor, "B L"], Annotated[Tensor, "B L"]]:
    """Pad the rows to one length, and return the ids and their attention mask."""
    width = max(map(len, rows))
    lengths = [len(row) for row in rows]
    mask = attention_mask(lengths, device)
    if side == "left":
        padded, mask = [[filler] * (width - len(row)) + row for row in rows], mask.flip(-1)
    else:
        padded = [row + [filler] * (width - len(row)) for row in rows]
    return on_device(padded, device), mask


def coordinates(
    columns: Sequence[Sequence[int]], device: torch.device
) -> tuple[Annotated[Tensor, "N"], Annotated[Tensor, "N"]]:
    """Build an index of the given columns of each row. Unlike a mask, it needs no sync."""
    rows = [row for row, chosen in enumerate(columns) for _ in chosen]
    flat = [column for chosen in columns for column in chosen]
    return on_device(rows, device), on_device(flat, device)
