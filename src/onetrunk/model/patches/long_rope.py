"""LongRoPE by the row. transformers picks the short or the long factors for a whole batch."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onetrunk.core.ops.transfer import on_device
from onetrunk.model.patches.reroute import reroute


class LongRope:
    """A model's LongRoPE modules, which most families do not have."""

    def __init__(self, model: nn.Module, paths: Iterable[str]) -> None:
        self._modules: list[Any] = [model.get_submodule(path) for path in paths]

    def lengths(self, rows: Iterable[int], device: torch.device) -> Tensor | None:
        """Put the lengths of a batch's texts on the device, if they matter."""
        return on_device(list(rows), device) if self._modules else None

    def by_row(self, lengths: Tensor | None) -> AbstractContextManager[None]:
        """Encode each row's positions as in a text of its length that is read alone."""
        return reroute(
            {
                module: partial(_encode, module.config.rope_parameters, lengths)
                for module in self._modules
                if lengths is not None
            }
        )


def _encode(
    rope: dict[str, Any],
    lengths: Tensor,
    forward: Callable[..., tuple[Tensor, ...]],
    x: Tensor,
    position_ids: Tensor,
) -> tuple[Tensor, ...]:
    limit = rope["original_max_position_embeddings"]
    # The module chooses by the largest position that it is given.
    short = forward(x, position_ids.clamp(max=limit - 1))
    long = forward(x, nn.functional.pad(position_ids, (0, 1), value=limit))
    is_long = (lengths[: len(x)] > limit).view(len(x), -1, 1)  # a pack has one for each token
    return tuple(torch.where(is_long, a[:, :-1], b) for a, b in zip(long, short, strict=True))
