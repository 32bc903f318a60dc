"""The weights of a network by name, and those of them that a checkpoint holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Size, Tensor

from onetrunk.core.errors import UsageError
from onetrunk.model.config import ModelConfig


@dataclass(frozen=True)
class Scattered:
    """A tensor whose parts are in several processes. All of them must read or write it together."""

    shape: Size
    dtype: torch.dtype
    requires_grad: bool
    detach: Callable[[], Tensor]  # the whole
    copy_: Callable[[Tensor], None]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


Held = Tensor | Scattered


def count_of(weight: Held) -> int:
    """Count a weight's elements, also where 4-bit weights are packed."""
    return Size(getattr(getattr(weight, "quant_state", None), "shape", weight.shape)).numel()


def unstored_weights(weights: Mapping[str, Held], settings: ModelConfig) -> dict[str, Held]:
    """Select the weights that reloading would not restore. Shared ones go under the policy.

    A random start is among them, since another machine or version may draw it otherwise.
    """
    drawn = ("model.", "policy.", "reference.") if settings.random_init else ()
    return {
        name: weight
        for name, weight in weights.items()
        if weight.requires_grad or name.startswith(("mask_policy.", "q_heads.", *drawn))
    }


@torch.no_grad()
def load_weights_into(weights: Mapping[str, Held], stored: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        found = stored.get(name)
        if found is None or found.shape != weight.shape:
            raise UsageError(
                f"The checkpoint has no weight {name} of shape {list(weight.shape)}. Use the "
                "versions of transformers and peft that wrote it."
            )
        weight.copy_(found)
