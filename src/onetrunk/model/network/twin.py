"""Copies of the policy that share its frozen weights."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from onetrunk.model.loading.trainable import trains
from onetrunk.model.loading.weights import Held
from onetrunk.model.network.language_model import LanguageModel
from onetrunk.model.patches.mixed_precision import product_weights
from onetrunk.model.patches.reroute import blocks_in


def snapshot(policy: LanguageModel, dtype: torch.dtype) -> LanguageModel:
    """Make a frozen copy of the policy, leaving out adapters that still change nothing."""
    untrained: list[Any] = [module for module in policy.modules() if _is_untrained_adapter(module)]
    substitutes = {id(module): module.get_base_layer() for module in untrained}
    return _copy_trainable(policy, _round_weights(policy, dtype) | substitutes).requires_grad_(
        False
    )


def refreshable_snapshot(policy: LanguageModel, dtype: torch.dtype) -> LanguageModel:
    """Make a frozen copy of the policy that `refresh` can update."""
    return _copy_trainable(policy, _round_weights(policy, dtype)).requires_grad_(False)


@torch.no_grad()
def refresh(
    twin: LanguageModel, policy: LanguageModel, held: Callable[[nn.Parameter], Held]
) -> None:
    for name, weight in policy.named_parameters():
        if weight.requires_grad:
            held(twin.get_parameter(name)).copy_(held(weight).detach())


def copy_for_critic(policy: LanguageModel) -> LanguageModel:
    """Make a trainable copy for a critic, sharing the output layer that it never uses."""
    head = policy.model.get_output_embeddings()
    return _copy_trainable(policy, {id(head): head})


def copy_head(model: LanguageModel, values: Mapping[nn.Parameter, Tensor]) -> LanguageModel:
    """Make a frozen copy without blocks, which can only turn states into logits.

    Its weights use the memory of the model's, or of their `values`, and stay if those move away.
    """
    inner = model.model
    substitutes: dict[int, Any] = {id(block): nn.Identity() for block in blocks_in(inner)}
    in_blocks = {weight for block in blocks_in(inner) for weight in block.parameters()}
    for weight in set(inner.parameters()) - in_blocks:
        substitutes[id(weight)] = nn.Parameter(values.get(weight, weight.data), False)
    return LanguageModel(deepcopy(inner, substitutes), model.anatomy, model.fast_paths)


def _round_weights(policy: LanguageModel, dtype: torch.dtype) -> dict[int, Any]:
    """Copy the trainable matmul weights in the precision in which the policy reads them."""
    return {
        id(weight): nn.Parameter(weight.detach().to(dtype))
        for weight in product_weights(policy)
        if weight.requires_grad and weight.dtype != dtype
    }


def _copy_trainable(policy: LanguageModel, substitutes: dict[int, Any]) -> LanguageModel:
    """Copy what trains and the modules that lead to it, and share all the rest."""
    model = policy.model
    shared: list[Any] = [model.config, model.generation_config, *model.buffers()]
    shared += [parameter for parameter in model.parameters() if not parameter.requires_grad]
    shared += [module for module in model.modules() if not trains(module)]
    twin = deepcopy(model, {id(item): item for item in shared} | substitutes)
    return LanguageModel(twin, policy.anatomy, policy.fast_paths)


def _is_untrained_adapter(module: Any) -> bool:
    """Recognise a plain LoRA layer whose B is still zero. Variants such as DoRA never count."""
    return (
        bool(getattr(module, "lora_B", None))
        and not module.lora_variant
        and not any(w.any() for name, w in module.named_parameters() if "lora_B." in name)
    )
