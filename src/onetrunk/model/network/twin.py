"""A second set of trainable weights on the same trunk."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from onetrunk.model.loading.trainable import trains
from onetrunk.model.loading.weights import Held
from onetrunk.model.network.language_model import LanguageModel
from onetrunk.model.patches.mixed_precision import product_weights


def snapshot(policy: LanguageModel, dtype: torch.dtype) -> LanguageModel:
    """The policy as it is now, frozen. An adapter that still changes nothing is left out."""
    untrained = [module for module in policy.modules() if _is_untrained_adapter(module)]
    substitutes = {id(module): module.base_layer for module in untrained}
    return _twin(policy, _rounded(policy, dtype) | substitutes).requires_grad_(False)


def refreshable_snapshot(policy: LanguageModel, dtype: torch.dtype) -> LanguageModel:
    """With a place for every weight that trains."""
    return _twin(policy, _rounded(policy, dtype)).requires_grad_(False)


@torch.no_grad()
def refresh(
    twin: LanguageModel, policy: LanguageModel, held: Callable[[nn.Parameter], Held]
) -> None:
    for name, weight in policy.named_parameters():
        if weight.requires_grad:
            held(twin.get_parameter(name)).copy_(held(weight).detach())


def trainable_branch(policy: LanguageModel) -> LanguageModel:
    """A copy that trains on its own. It gives states only, so the output layer is not copied."""
    head = policy.model.get_output_embeddings()
    return _twin(policy, {id(head): head})


def _rounded(policy: LanguageModel, dtype: torch.dtype) -> dict[int, Any]:
    """Copies in the precision in which the policy's own products read these weights."""
    return {
        id(weight): nn.Parameter(weight.detach().to(dtype))
        for weight in product_weights(policy)
        if weight.requires_grad and weight.dtype != dtype
    }


def _twin(policy: LanguageModel, substitutes: dict[int, Any]) -> LanguageModel:
    """Copies what trains, and the modules that lead to it. All the rest is the very same object."""
    model = policy.model
    shared: list[Any] = [model.config, model.generation_config, *model.buffers()]
    shared += [parameter for parameter in model.parameters() if not parameter.requires_grad]
    shared += [module for module in model.modules() if not trains(module)]
    twin = deepcopy(model, {id(item): item for item in shared} | substitutes)
    return LanguageModel(twin, policy.anatomy, policy.fast_paths)


def _is_untrained_adapter(module: Any) -> bool:
    """Plain LoRA adds B(A(x)), and B starts at zero. Variants such as DoRA are always copied."""
    return (
        bool(getattr(module, "lora_B", None))
        and not module.lora_variant
        and not any(parameter.any() for parameter in module.lora_B.parameters())
    )
