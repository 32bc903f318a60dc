"""Attention for one new token a row, where rows that have the same prompt share its keys.

A cache hands `Shared` to the model in place of keys and of values, and the model passes them on to
transformers' `sdpa` function. While decoding, `patches/libraries.py` routes them here.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Annotated, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from onetrunk.core.ops.precision import multiplies_into_fp32
from onetrunk.core.ops.transfer import on_device


class Groups(NamedTuple):
    """Each prompt's rows, so that all their queries can meet its keys in one product."""

    rows: Annotated[Tensor, "P G"]  # a smaller group is filled up with any
    prompts: Annotated[Tensor, "B"]
    places: Annotated[Tensor, "B"]  # in the group

    @classmethod
    def of(
        cls,
        prompts: Sequence[int | None],
        device: torch.device,
        count: int,
        size: int | None = None,
    ) -> Self:
        """Group rows by their prompt's number, which is below `count`. An idle row has none."""
        members: list[list[int]] = [[] for _ in range(count)]
        places = []
        for row, prompt in enumerate(prompts):
            own = [] if prompt is None else members[prompt]
            places.append(len(own))
            own.append(row)
        size = size or max(places) + 1
        rows = [own + [0] * (size - len(own)) for own in members]
        numbers = [prompt or 0 for prompt in prompts]
        return cls(*(on_device(part, device) for part in (rows, numbers, places)))

    def written_into(self, old: Self | None) -> Self:
        """Reuse the old tensors if they have the right shapes, since a graph may read them."""
        if old is None or [part.shape for part in old] != [part.shape for part in self]:
            return self
        for own, new in zip(old, self, strict=True):
            own.copy_(new)
        return old

    def by_prompt(self, of_rows: Annotated[Tensor, "B H Q X"]) -> Annotated[Tensor, "P H G*Q X"]:
        return of_rows[self.rows].transpose(1, 2).flatten(2, 3)

    def by_row(self, of_prompts: Annotated[Tensor, "P H G*Q X"]) -> Annotated[Tensor, "B H Q X"]:
        return of_prompts.unflatten(2, (self.rows.shape[1], -1))[self.prompts, :, self.places]


class Shared(NamedTuple):
    """Keys or values."""

    of_prompts: Annotated[Tensor, "P H L D"]
    own: Annotated[Tensor, "B H T D"] | None  # cross-attention has none
    groups: Groups

    @property
    def shape(self) -> tuple[int, ...]:
        _, heads, length, width = self.of_prompts.shape
        own = 0 if self.own is None else self.own.shape[2]
        return len(self.groups.prompts), heads, length + own, width


def attend_to_either(
    sdpa: Callable[..., Any], module: nn.Module, query: Tensor, key: Any, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(key, Shared):
        return attend(query, key, *args, **kwargs), None
    return sdpa(module, query, key, *args, **kwargs)


def attend(
    query: Annotated[Tensor, "B heads 1 D"],
    keys: Shared,
    values: Shared,
    attention_mask: Annotated[Tensor, "B 1 1 L+T"] | None,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **_others: Any,
) -> Annotated[Tensor, "B 1 heads D"]:
    rows, heads, _, width = query.shape
    groups, (_, key_heads, length, _) = keys.groups, keys.of_prompts.shape
    dtype = keys.of_prompts.dtype
    queries = query.to(dtype).reshape(rows, key_heads, -1, width)
    with torch.autocast(query.device.type, enabled=False):
        scores = groups.by_row(_scores(groups.by_prompt(queries), keys.of_prompts))
        if keys.own is not None:
            scores = torch.cat([scores, _scores(queries, keys.own)], -1)
        scores = scores.reshape(rows, heads, 1, -1).mul_(
            width**-0.5 if scaling is None else scaling
        )
        for term in (attention_mask, position_bias):
            if term is not None:
                scores = scores.where(term, -inf) if term.dtype == torch.bool else scores.add_(term)
        weights = scores.softmax(-1).to(dtype).view(*queries.shape[:3], -1)
        output = groups.by_row(groups.by_prompt(weights[..., :length]) @ values.of_prompts)
        if values.own is not None:
            output += weights[..., length:] @ values.own
    return output.reshape(rows, 1, heads, -1)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Compute attention scores in fp32, since some models' are too large for 16 bits."""
    if not multiplies_into_fp32(keys.device, keys.dtype):
        return queries.float() @ keys.float().mT
    scores = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
    return scores.unflatten(0, keys.shape[:2])
