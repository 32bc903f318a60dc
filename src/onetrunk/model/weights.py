"""The weights of a network that a checkpoint holds, by name."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from onetrunk.errors import UsageError
from onetrunk.model.config import ModelConfig


def unstored_weights(network: nn.Module, settings: ModelConfig) -> dict[str, Tensor]:
    """Those that loading the models again would not give. A shared one is under the policy.

    A random start is among them, since another machine or version may draw it otherwise.
    """
    drawn = ("model.", "policy.", "reference.") if settings.random_init else ()
    return {
        name: weight
        for name, weight in network.named_parameters()
        if weight.requires_grad or name.startswith(("mask_policy.", *drawn))
    }


@torch.no_grad()
def load_weights_into(weights: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        found = stored.get(name)
        if found is None or found.shape != weight.shape:
            raise UsageError(
                f"The checkpoint has no weight {name} of shape {list(weight.shape)}. Use the "
                "versions of transformers and peft that wrote it."
            )
        weight.copy_(found)
