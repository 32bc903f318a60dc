"""Running a vocabulary-wide head on a few positions at a time, and keeping no logits."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onetrunk.core.ops.precision import multiplies_into_fp32

_UPCAST_ELEMENTS = 2**23
_WIDE = 8192  # outputs, from which torch's usual CPU product can run at half the speed of oneDNN's
_HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)

Results = tuple[Tensor | None, ...]
Head = Callable[[Tensor, slice], Results]  # of some rows of the states, and which those are
Way = Callable[[Head, Tensor, slice], Results]


class OutputLayer(nn.Linear):
    """Its output is fp32: rounded to bf16, a logit of 100 would be off by a quarter of a nat."""

    # While this is set, backward adds to `weight.grad` itself, and autograd sees no gradient.
    sums_in_place = False
    _rounded: dict[Any, Tensor] | None = None

    @contextmanager
    def keeping_cast(self) -> Iterator[None]:
        """For passes without gradients, between which the weight does not change."""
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
        if _HAS_ONEDNN and rows.is_cpu and is_fp32 and len(weight) >= _WIDE and len(rows):
            # The public way to oneDNN copies the result into another layout.
            return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
        return _product(rows, weight.T, low)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, *_ = ctx.needs_input_grad
        rows_grad = _product(grad, weight, ctx.low) if for_rows else None
        if for_weight and ctx.owner is not None:
            _add_to_gradient(ctx.owner, grad.T, rows, ctx.low)
            for_weight = False
        return rows_grad, _product(grad.T, rows, ctx.low) if for_weight else None, None, None


def _add_to_gradient(weight: Tensor, left: Tensor, right: Tensor, low: torch.dtype | None) -> None:
    if weight.grad is None:
        weight.grad = _product(left, right, low)
    elif multiplies_into_fp32(left.device, low):
        weight.grad.add_(_product(left, right, low))
    else:
        weight.grad.addmm_(left, right.float())


def _product(left: Tensor, right: Tensor, low: torch.dtype | None) -> Tensor:
    if not left.numel():
        return left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
    with torch.autocast(left.device.type, enabled=False):
        if multiplies_into_fp32(left.device, low):
            return torch.mm(left.to(low), right.to(low), out_dtype=torch.float32)
        if right.dtype == torch.float32:
            return left.float() @ right
        parts = right.split(max(_UPCAST_ELEMENTS // len(right), 1), 1)
        return torch.cat([left.float() @ part.float() for part in parts], 1)


def in_chunks(head: Head, states: Tensor, size: int, way: Way) -> list[Tensor | None]:
    """Each of the head's results for all the states."""
    count, chunks = len(states), []
    for end in reversed(range(count, 0, -size)):
        rows = slice(max(end - size, 0), end)
        # Backward begins with the last chunk, so that one is full, and is simply kept.
        is_kept = end == count or not torch.is_grad_enabled()
        chunks.append(head(states[rows], rows) if is_kept else way(head, states[rows], rows))
    return [None if parts[0] is None else torch.cat(parts) for parts in zip(*chunks, strict=True)]


def recompute(head: Head, states: Tensor, rows: slice) -> Results:
    return checkpoint(head, states, rows, use_reentrant=False, preserve_rng_state=False)


def with_slopes(head: Head, states: Tensor, rows: slice) -> Results:
    """For a frozen head with one number a position, whose gradient the loss can only scale.

    So that is computed while the logits are there, and they are never computed again.
    """
    leaves = states.detach().requires_grad_()
    numbers, *others = head(leaves, rows)
    assert numbers is not None and all(other is None for other in others)
    (slopes,) = torch.autograd.grad(numbers.sum(), leaves)
    zeros = ((states - states.detach()).float() * slopes).sum(-1)
    return numbers.detach() + zeros, *others
