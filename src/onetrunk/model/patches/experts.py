"""A mixture's experts, which are one tensor for each projection: in 16 bits, and with adapters."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onetrunk.model.footprint.tracing import is_hollow
from onetrunk.model.patches.undo import patch

Factors = dict[str, tuple[Tensor, Tensor, float]]  # of each weight's update, and their scale


def expert_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    is_experts = hasattr(type(module), "_apply_gate") or "Experts" in type(module).__name__
    own = module.named_parameters(recurse=False) if is_experts else ()
    return {name: weight for name, weight in own if weight.ndim == 3}


def is_expert_adapter(module: Any) -> bool:
    return "parameter_name" in vars(module) and module.num_experts > 1


def adapted_experts(model: Any) -> list[nn.Module]:
    return list(dict.fromkeys(m.get_base_layer() for m in model.modules() if is_expert_adapter(m)))


def run_in_low_precision(experts: nn.Module, states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run experts on 16-bit weights. Autocast skips `grouped_mm`, which is slow in fp32."""
    kind, weights = states.device.type, expert_weights(experts)
    casts = vars(experts).get("kept_casts", {}) if torch.is_autocast_cache_enabled() else {}
    if torch.is_autocast_enabled(kind) and not casts:
        casts |= {name: w.to(torch.get_autocast_dtype(kind)) for name, w in weights.items()}
    with _hiding_weights(experts, casts):
        return type(experts).forward(experts, states, *args, **kwargs)


def adapt_experts(model: Any) -> None:
    """Add each adapter to its experts inside their own pass, and keep the sum no longer.

    peft adds it outside, where a sharded weight is not whole, and keeps a second copy of every
    expert for the backward pass.
    """
    # The planner traces a hollow model both with and without the recomputation.
    run = _run_merged if is_hollow(model) else _run_merged_again_in_backward
    for module in model.modules():
        if is_expert_adapter(module):
            experts = module.get_base_layer()
            patch(module, "forward", MethodType(_hand_factors_down, module))
            patch(experts, "forward", MethodType(run, experts))


def _hand_factors_down(layer: Any, *args: Any, **kwargs: Any) -> Any:
    factors: Factors = {}
    while is_expert_adapter(layer):  # one for each weight, nested
        if not (layer.disable_adapters or layer.merged):
            factors[layer.parameter_name] = layer.get_delta_factors(layer.active_adapters[0])
        layer = layer.base_layer
    return layer(*args, factors=factors, **kwargs)


def _run_merged_again_in_backward(experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not (kwargs.get("factors") and torch.is_grad_enabled()):
        return _run_merged(experts, *args, **kwargs)
    return checkpoint(
        _run_merged, experts, *args, use_reentrant=False, preserve_rng_state=False, **kwargs
    )


def _run_merged(
    experts: nn.Module, *args: Any, factors: Factors | None = None, **kwargs: Any
) -> Any:
    merged = {
        name: torch.baddbmm(getattr(experts, name), left, right, alpha=scale)
        for name, (left, right, scale) in (factors or {}).items()
    }
    with _hiding_weights(experts, merged):
        return type(experts).forward(experts, *args, **kwargs)


@contextmanager
def _hiding_weights(experts: nn.Module, stand_ins: dict[str, Tensor]) -> Iterator[None]:
    vars(experts).update(stand_ins)  # these hide the parameters of the same names
    try:
        yield
    finally:
        for name in stand_ins:
            del vars(experts)[name]
