"""A vocabulary-wide linear layer that avoids large temporaries."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onetrunk.core.ops.precision import multiplies_into_fp32
from onetrunk.model.loading.vocabulary import plain_layer

_UPCAST_ELEMENTS = 2**23
_WIDE = 8192  # outputs, from which torch's usual CPU product can run at half the speed of oneDNN's
HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


class OutputLayer(nn.Linear):
    """A linear layer with fp32 output: in bf16, a logit of 100 is off by a quarter of a nat."""

    # While this is set, backward adds to `weight.grad` itself, and autograd sees no gradient.
    sums_in_place = False
    _rounded: dict[Any, Tensor] | None = None

    @contextmanager
    def keeping_cast(self) -> Iterator[None]:
        """Cache the 16-bit weight across passes without gradients, while it does not change."""
        self._rounded = {}
        try:
            yield
        finally:
            del self._rounded

    def forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
        low = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        weight: Tensor = self.weight
        if self._rounded is not None and multiplies_into_fp32(input.device, low):
            if low not in self._rounded:
                self._rounded[low] = weight.to(low)
            weight = self._rounded[low]
        rows = _Product.apply(input.flatten(0, -2), weight, low, self.sums_in_place)
        output = rows.unflatten(0, input.shape[:-1])
        return output if self.bias is None else output + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, low: torch.dtype | None, sums_in_place: bool
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.low = low
        ctx.owner = weight if sums_in_place else None  # what is saved may come back as a copy
        is_fp32 = low is None and rows.dtype == weight.dtype == torch.float32
        if HAS_ONEDNN and rows.is_cpu and is_fp32 and len(weight) >= _WIDE and len(rows):
            # The public way to oneDNN copies the result into another layout.
            return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
        return _multiply(rows, weight.T, low)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, *_ = ctx.needs_input_grad
        rows_grad = _multiply(grad, weight, ctx.low) if for_rows else None
        if for_weight and ctx.owner is not None:
            _add_to_gradient(ctx.owner, grad.T, rows, ctx.low)
            for_weight = False
        return rows_grad, _multiply(grad.T, rows, ctx.low) if for_weight else None, None, None


def _add_to_gradient(weight: Tensor, left: Tensor, right: Tensor, low: torch.dtype | None) -> None:
    if weight.grad is None:
        weight.grad = _multiply(left, right, low)
    # Into a single row, a product rounds by the sum's address, which a resume under DDP changes.
    elif multiplies_into_fp32(left.device, low) or len(weight) == 1:
        weight.grad.add_(_multiply(left, right, low))
    else:
        weight.grad.addmm_(left, right.float())


def _multiply(left: Tensor, right: Tensor, low: torch.dtype | None) -> Tensor:
    if not left.numel():
        return left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
    with torch.autocast(left.device.type, enabled=False):
        if multiplies_into_fp32(left.device, low):
            return torch.mm(left.to(low), right.to(low), out_dtype=torch.float32)
        if right.dtype == torch.float32:
            return left.float() @ right
        parts = right.split(max(_UPCAST_ELEMENTS // len(right), 1), 1)
        return torch.cat([left.float() @ part.float() for part in parts], 1)


class InPlaceSums:
    """Adds gradients of the vocabulary's size straight to their sum, and never builds one whole."""

    def __init__(self, network: Any) -> None:
        embedding = plain_layer(network.model.get_input_embeddings())
        vocabulary = getattr(embedding, "num_embeddings", None)
        optimized = set(network.optimized_parameters().values())
        self._tables = [
            module
            for module in network.modules()
            if isinstance(module, nn.Embedding)
            and module.num_embeddings == vocabulary
            and module.weight in optimized
        ]
        self._layers = [module for module in network.modules() if isinstance(module, OutputLayer)]
        head = network.model.get_output_embeddings()
        self._head_weight = head.weight if isinstance(head, OutputLayer) else None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Accumulate embedding gradients row by row, and output layers' in the matmul itself."""
        with ExitStack() as changes:

            def change(module: nn.Module, name: str, value: Any) -> None:
                changes.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)

            for layer in self._layers:
                change(layer, "sums_in_place", True)
            for table in self._tables:
                # A sum of sparse ones would grow with the batch. A tied head starts a dense one.
                if table.weight.grad is None and table.weight is not self._head_weight:
                    table.weight.grad = torch.zeros_like(table.weight)
                change(table, "sparse", True)
                if table.padding_idx is not None:
                    # Torch would pick out the other rows, and wait for the device to count them.
                    hook = partial(_detach_at, table.padding_idx)
                    changes.enter_context(table.register_forward_hook(hook))
                    change(table, "padding_idx", None)
            yield


def _detach_at(token: int, _table: nn.Module, inputs: Any, rows: Tensor) -> Tensor:
    return rows.where(inputs[0][..., None] != token, rows.detach())
