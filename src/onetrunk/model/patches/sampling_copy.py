"""A copy of the weights that train, made for one round of sampling, where every token reads them.

Adapters are merged into it. On a CPU it is also laid out as oneDNN's products read it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from onetrunk.core.ops.precision import Numerics
from onetrunk.model.patches.output_layer import HAS_ONEDNN
from onetrunk.model.patches.reroute import Function, with_forwards

_WORTH_PACKING = 2**18  # weights in a layer
_TYPICAL_ROWS = 32  # a hint for the layout, which serves any number


def can_pack(numerics: Numerics) -> bool:
    return HAS_ONEDNN and numerics.device.type == "cpu" and not numerics.is_mixed


def find_copied_layers(module: Any, packs: bool) -> Iterator[Any]:
    """Yield the layers with a plain adapter, and if `packs` the large ones that train whole."""
    if "lora_A" in module._modules:
        is_plain = not (module.lora_variant or any(module.lora_bias.values()))
        is_in_use = not (
            module.merged or module.disable_adapters or "parameter_name" in vars(module)
        )
        if is_plain and is_in_use and _is_linear(module.base_layer):
            yield module
    elif not _is_linear(module):
        for child in module.children():
            yield from find_copied_layers(child, packs)
    elif packs and module.weight.requires_grad and module.weight.numel() >= _WORTH_PACKING:
        yield module


@torch.no_grad()
def use_sampling_copy(blocks: nn.Module, packs: bool) -> AbstractContextManager[None]:
    """Copy these blocks' layers as they are now, and run them from the copy."""
    layers = enumerate(find_copied_layers(blocks, packs))
    return with_forwards({layer: _copy(layer, packs, seed) for seed, layer in layers})


@torch.no_grad()
def use_casts(blocks: nn.Module, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Run the layers that train from casts. Compiled, they would be cast for every token."""
    layers: list[Any] = [layer for layer in blocks.modules() if _is_linear(layer)]
    return with_forwards(
        {
            layer: partial(F.linear, weight=_get_matrix(layer).to(dtype), bias=layer.bias)
            for layer in layers
            if layer.weight.requires_grad
        }
    )


def _copy(layer: Any, packs: bool, seed: int) -> Function:
    base = getattr(layer, "base_layer", layer)
    weight = _get_matrix(base)
    if base is not layer:
        merged = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for name in filter(layer.lora_A.__contains__, layer.active_adapters):
            up, down = layer.lora_B[name].weight.float(), layer.lora_A[name].weight.float()
            merged.addmm_(up, down, alpha=layer.scaling[name])
        weight = round_without_bias(merged, weight.dtype, seed)
    if packs and weight.numel() >= _WORTH_PACKING:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        return partial(_multiply_packed, packed, base.bias)
    return partial(F.linear, weight=weight, bias=base.bias)


def round_without_bias(matrix: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round each element up or down, with the odds that keep its expected value.

    Most of an adapter's changes are below half a step of bf16. Rounded to the nearest value they
    would vanish, and the rollouts would come from an older policy than the one that learns.
    """
    if dtype == matrix.dtype:
        return matrix
    nearest = matrix.to(dtype)
    error = matrix - nearest
    other = nearest.nextafter(torch.full_like(nearest, inf).copysign(error.to(dtype)))
    # A number for each row and each column is enough to make any two elements' draws independent.
    numbers = torch.rand(sum(matrix.shape), generator=torch.Generator().manual_seed(seed))
    of_rows, of_columns = numbers.to(matrix.device).split(list(matrix.shape))
    draws = (of_rows[:, None] + of_columns).frac_()
    return other.where(draws < error.div_(other - nearest), nearest)


def _multiply_packed(weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


def _get_matrix(layer: Any) -> Tensor:
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D)
