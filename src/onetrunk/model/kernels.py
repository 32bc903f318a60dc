"""Faster operations in place of a model's own, with the same weights and the same results."""

import platform
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from onetrunk.model.tracing import is_hollow

_WIDE = 8192  # outputs


def use_fast_kernels(model: Any) -> None:
    for path, module in list(model.named_modules()):
        # These spell out the tanh approximation in eight operations, and keep five for backward.
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            model.set_submodule(path, nn.GELU(approximate="tanh"))
    head = model.get_output_embeddings()
    if suits_onednn(head, model.device) and not is_hollow(model):
        head.__class__ = WideLinear


def suits_onednn(head: nn.Module | None, device: torch.device) -> bool:
    is_x86 = device.type == "cpu" and platform.machine() in ("x86_64", "AMD64")
    is_plain_and_wide = type(head) is nn.Linear and head.bias is None and head.out_features >= _WIDE
    return is_plain_and_wide and is_x86 and torch.backends.mkldnn.is_available()


class WideLinear(nn.Linear):
    """At a vocabulary's width, torch's usual CPU product runs at half the speed of oneDNN's."""

    def forward(self, input: Tensor) -> Tensor:
        is_fp32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if input.is_cpu and is_fp32 and input.numel():
            rows = _OneDnnProduct.apply(input.flatten(0, -2), self.weight)
            return rows.unflatten(0, input.shape[:-1])
        return super().forward(input)


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        # Not through `F.linear`, which ZeRO-3 replaces.
        return torch.ops.aten.linear(rows.to_mkldnn(), weight).to_dense()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight = ctx.needs_input_grad
        return grad @ weight if for_rows else None, grad.T @ rows if for_weight else None
