"""A few trainable rows of an embedding or a head, without peft's copy of the table in each pass."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onetrunk.core.ops.transfer import constant
from onetrunk.model.patches.undo import patch


def speed_up_token_rows(model: nn.Module) -> None:
    for module in model.modules():
        if "trainable_tokens_delta" in module._modules:
            forward = _look_up if isinstance(module.base_layer, nn.Embedding) else _project
            patch(module, "forward", MethodType(forward, module))


def _trained_rows(layer: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    (name,) = layer.active_adapters
    return constant(tuple(layer.token_indices[name]), device), layer.trainable_tokens_delta[name]


def _look_up(layer: Any, ids: Tensor) -> Tensor:
    states = layer.base_layer(ids)
    if layer.disable_adapters or layer.merged:
        return states
    tokens, rows = _trained_rows(layer, ids.device)
    is_trained, places = (ids[..., None] == tokens).max(-1)
    own = F.embedding(places, rows).to(states.dtype)
    if (scale := layer._get_embed_scale()) is not None:
        own = own * scale.to(own.dtype)
    return torch.where(is_trained[..., None], own, states)


def _project(layer: Any, states: Tensor) -> Tensor:
    logits, bias = layer.base_layer(states), layer.base_layer.bias
    if layer.disable_adapters or layer.merged:
        return logits
    tokens, rows = _trained_rows(layer, states.device)
    with torch.autocast(states.device.type, enabled=False):
        own = F.linear(states.float(), rows.float(), None if bias is None else bias[tokens].float())
    # Sharding engines hook their backward pass on a layer's output, which must then stay as it is.
    replace = logits.index_copy if logits.requires_grad else logits.index_copy_
    return replace(-1, tokens, own.to(logits.dtype))
