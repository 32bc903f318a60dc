"""Mixed precision: frozen weights and products in 16 bits, what trains and the logits in fp32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from onetrunk.core.errors import UsageError
from onetrunk.core.ops.precision import Numerics
from onetrunk.model.loading.vocabulary import plain_layer
from onetrunk.model.patches.experts import adapt_experts, expert_weights, run_in_low_precision
from onetrunk.model.patches.output_layer import OutputLayer
from onetrunk.model.patches.token_rows import speed_up_token_rows
from onetrunk.model.patches.undo import patch

_T5_FAMILY = ("t5", "mt5", "umt5", "longt5", "switch_transformers")


def check_range(key: str, config: Any, numerics: Numerics) -> None:
    if numerics.precision == "fp16" and config.model_type in _T5_FAMILY:
        raise overflow(key, f"a {config.model_type} model's activations overflow")


def overflow(key: str, cause: str) -> UsageError:
    return UsageError(f"{key}: {cause} in fp16. Use bf16, or fp32 on a device without it.")


def mix_precision(model: Any, output: nn.Module | None, numerics: Numerics) -> None:
    """Round the frozen weights, and run the model under autocast. Set `requires_grad` first.

    Both outlast the run: weights of two precisions would not run without autocast.
    """
    sensitive = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    # On a CPU, a norm with 16-bit weights refuses the fp32 states that some families give it.
    norms = {p for m in model.modules() if isinstance(m, nn.LayerNorm) for p in m.parameters()}
    for name, weight in model.named_parameters():
        is_fp32 = weight.requires_grad or weight in norms or any(s in name for s in sensitive)
        if weight.is_floating_point():
            weight.data = weight.data.to(torch.float32 if is_fp32 else numerics.dtype)
    if model.device != numerics.device:
        model.to(numerics.device)
    for entrance in (model, model.get_encoder()) if model.config.is_encoder_decoder else (model,):
        _wrap_in_autocast(entrance, numerics)
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):  # peft would go to fp32 and back
            patch(module, "cast_input_dtype_enabled", not numerics.is_mixed)
        if numerics.is_mixed and any(w.requires_grad for w in expert_weights(module).values()):
            patch(module, "forward", MethodType(run_in_low_precision, module))
    adapt_experts(model)
    speed_up_token_rows(model)
    if numerics.is_mixed and isinstance(output := output and plain_layer(output), nn.Linear):
        patch(output, "__class__", OutputLayer)


def _wrap_in_autocast(module: Any, numerics: Numerics) -> None:
    own = type(module).forward

    @wraps(own)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A model that is to be sharded is prepared on the host, and runs on the device.
        given = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        with torch.autocast(given.device.type, numerics.dtype):
            return own(self, *args, **kwargs)

    if numerics.is_mixed:
        module.forward = MethodType(forward, module)  # a twin's copy is bound to the twin
    elif getattr(module.forward, "__wrapped__", None) is own:  # left by an earlier run
        del module.forward


def under_autocast(model: Any, numerics: Numerics) -> torch.autocast:
    """Return the context in which a model that was loaded in two precisions runs."""
    is_mixed = numerics.is_mixed and len({weight.dtype for weight in model.parameters()}) > 1
    return torch.autocast(model.device.type, numerics.dtype, is_mixed, cache_enabled=False)


@contextmanager
def keeping_casts(network: nn.Module, numerics: Numerics) -> Iterator[None]:
    """Keep the 16-bit weight copies across passes, by being the outermost autocast context."""
    with torch.autocast(numerics.device.type, enabled=False), ExitStack() as kept:
        for module in network.modules():
            if isinstance(module, OutputLayer):
                kept.enter_context(module.keeping_cast())
            elif expert_weights(module):
                vars(module)["kept_casts"] = {}
                kept.callback(vars(module).pop, "kept_casts")
        yield


def product_weights(model: Any) -> Iterator[nn.Parameter]:
    """Yield the weights that are only ever read in the low precision."""
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D) and not isinstance(module, OutputLayer):
            yield from module.parameters(recurse=False)
        yield from expert_weights(module).values()
