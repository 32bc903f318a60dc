"""Splitting work by length, packing or padding it, and masking the padding."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from itertools import accumulate
from math import ceil
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import Ids

# One more pass costs about as much as this share of a full one.
_PADDING_SHARE = 1 / 8

# One more call of attention costs about as much as so many scores of a query with a key.
_SCORES_A_CPU_CALL, _SCORES_A_GPU_CALL = 2**11, 2**20
# The padding that a bucket may have: a share of its own tokens, or else of the pack's.
BUCKET_PADDING, _SMALL_BUCKET_PADDING = 1 / 4, 1 / 32

Item = TypeVar("Item")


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


def packed_batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Group indices into few batches of at most `budget` tokens, by best fit and longest first."""
    batches: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # what is free in which batch, in order
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (at := bisect_left(rooms, (lengths[index], 0))) == len(rooms):
            rooms.append((budget, len(batches)))
            batches.append([])
        room, batch = rooms.pop(at)
        batches[batch].append(index)
        insort(rooms, (room - lengths[index], batch))
    return batches


class Bucket(NamedTuple):
    """Rows of a pack that attend in one call: left-padded prefixes, then right-padded rows."""

    rows: list[int]
    before: list[int]  # the lengths of their prefixes
    width: int

    @property
    def keys(self) -> int:
        return max(self.before) + self.width


class Pack:
    """Rows that are laid end to end, and the buckets of similar rows in which they attend.

    A row may continue a prefix: a range of the `known` keys, which come before the pack's own.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        device: torch.device,
        prefixes: Sequence[range] = (),
        known: int = 0,
    ) -> None:
        self.device, self.tokens, self.known = device, sum(lengths), known
        prefixes = prefixes or [range(0)] * len(lengths)
        self.buckets = self._fill_buckets(lengths, list(map(len, prefixes)))
        self._order = [row for bucket in self.buckets for row in bucket.rows]
        starts = accumulate((lengths[row] for row in self._order), initial=0)
        self.starts = dict(zip(self._order, starts, strict=False))
        spans = [range(len(p), len(p) + n) for p, n in zip(prefixes, lengths, strict=True)]
        self.positions = self.join(spans)

        queries: list[int] = []
        keys: list[int] = []
        outputs: list[int] = []
        for bucket in self.buckets:
            before = max(bucket.before)
            for row in bucket.rows:
                start, length, prefix = self.starts[row], lengths[row], prefixes[row]
                # Any token can stand in for padding, since no real one attends to it.
                own = [*range(start, start + length), *[start] * (bucket.width - length)]
                outputs += range(len(queries), len(queries) + length)
                queries += own
                keys += [*[0] * (before - len(prefix)), *prefix, *(known + at for at in own)]
        # Where the buckets' tokens are in the pack, and the reverse. None: in the same places.
        is_padded = len(queries) > self.tokens
        self.queries = on_device(queries, device) if is_padded else None
        self.outputs = on_device(outputs, device) if is_padded else None
        self.keys = on_device(keys, device) if known else self.queries

    def ordered(self, rows: Sequence[Item]) -> list[Item]:
        return [rows[row] for row in self._order]

    def join(self, rows: Sequence[Sequence[int]]) -> Annotated[Tensor, "1 L"]:
        return on_device([value for row in self.ordered(rows) for value in row], self.device)[None]

    def _fill_buckets(self, lengths: Sequence[int], before: Sequence[int]) -> list[Bucket]:
        """Fill buckets, longest row first, until padding would cost more than another call."""
        spare = _SCORES_A_CPU_CALL if self.device.type == "cpu" else _SCORES_A_GPU_CALL
        buckets: list[Bucket] = []
        tokens = scores = 0  # those that the last bucket's rows need
        for row in sorted(range(len(lengths)), key=lambda row: (-lengths[row], -before[row])):
            length, needed = lengths[row], lengths[row] * (before[row] + lengths[row])
            tokens, scores = tokens + length, scores + needed
            if buckets:
                last = buckets[-1]
                slots = (len(last.rows) + 1) * last.width
                room = max(BUCKET_PADDING * tokens, _SMALL_BUCKET_PADDING * self.tokens)
                keys = max(last.keys, before[row] + last.width)
                if slots - tokens <= room and slots * keys - scores <= spare:
                    last.rows.append(row)
                    last.before.append(before[row])
                    continue
            buckets.append(Bucket([row], [before[row]], length))
            tokens, scores = length, needed
        return buckets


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
