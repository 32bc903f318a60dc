"""The room that a model's weights take, in bytes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from onetrunk.core.ops.precision import Numerics
from onetrunk.model.loading.quantized import BYTES_A_WEIGHT
from onetrunk.model.patches.experts import is_expert_adapter
from onetrunk.model.patches.mixed_precision import product_weights
from onetrunk.model.patches.reroute import blocks_in


class Weights(NamedTuple):
    frozen: int
    trainable: int
    snapshot: int  # a frozen copy of what trains
    casts: int  # what trains in the low precision, during a pass
    largest: int  # one tensor, in fp32
    largest_trainable: int
    largest_trainable_inside: int  # a block
    largest_block: int
    outside: int  # the blocks
    outside_trainable: int
    unpacked: int  # a quantised layer, or experts with their adapters and gradient, while in use
    merged: int  # the layers that have adapters, with those added in


def weigh(model: Any, quantized: Iterable[nn.Module], numerics: Numerics) -> Weights:
    """Measure a prepared model's weights, counting the layers in `quantized` as packed."""
    packed = {layer.get_parameter("weight") for layer in quantized}

    def size(weight: nn.Parameter) -> int:
        if numerics.quantization and weight in packed:
            return round(weight.numel() * BYTES_A_WEIGHT[numerics.quantization])
        return weight.nbytes

    narrow = numerics.dtype.itemsize
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    rounded = sum(weight.numel() for weight in product_weights(model) if weight.requires_grad)
    adapters: list[Any] = [layer for layer in model.modules() if "lora_A" in layer._modules]
    adapted = [
        layer.get_param() if is_expert_adapter(layer) else layer.weight for layer in adapters
    ]
    mixtures = [layer.get_base_layer() for layer in adapters if is_expert_adapter(layer)]
    experts = max((sum(map(size, layer.parameters())) for layer in mixtures), default=0)
    blocks = [sum(map(size, block.parameters())) for block in blocks_in(model)]
    inside = {weight for block in blocks_in(model) for weight in block.parameters()}
    return Weights(
        frozen=sum(map(size, frozen)) + sum(buffer.nbytes for buffer in model.buffers()),
        trainable=sum(map(size, trained)),
        snapshot=sum(map(size, trained)) - (4 - narrow) * rounded,
        casts=narrow * rounded * numerics.is_mixed,
        largest=4 * max(weight.numel() for weight in model.parameters()),
        largest_trainable=max(map(size, trained), default=0),
        largest_trainable_inside=max((size(w) for w in trained if w in inside), default=0),
        largest_block=max(blocks, default=0),
        outside=sum(size(weight) for weight in model.parameters() if weight not in inside),
        outside_trainable=sum(size(weight) for weight in trained if weight not in inside),
        unpacked=2 * 4 * max((weight.numel() for weight in packed), default=0) + 2 * experts,
        merged=4 * sum(weight.numel() for weight in {*adapted, *packed}),
    )
