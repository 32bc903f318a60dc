"""What a pass allocates, found by running the model's own code without its weights.

Every weight of a hollow model is a view of one block of zeros that is never written, and so takes
no memory. Products with weights are skipped. The pass has only a few tokens, and their number is a
prime that divides no width of the model: how often that prime divides a tensor's size then tells
whether the tensor is constant, linear or quadratic in the length.
"""

import mmap
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, count, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_COPIES = (aten._to_copy.default, aten.clone.default)
_LEAST_PRIME = 11


class Usage(NamedTuple):
    """The memory use of one pass, in bytes."""

    peak: int
    kept: int  # still there at the end of the pass
    largest_kept: int  # in one tensor
    block_kept: int  # the most that one block added


@dataclass
class Trace:
    sizes: list[int] = field(default_factory=list)  # of each allocation
    events: list[tuple[int, int]] = field(default_factory=list)  # which one, and 1 or -1
    block_edges: list[int] = field(default_factory=list)  # allocations before each block's ends

    def at(self, lengths: Mapping[int, int]) -> Usage:
        """Compute the memory use of a pass in which each prime is replaced by a real length."""
        sizes = [_rescale(size, lengths) for size in self.sizes]
        levels = list(accumulate((sign * sizes[at] for at, sign in self.events), initial=0))
        freed = {at for at, sign in self.events if sign < 0}
        kept = [0 if at in freed else size for at, size in enumerate(sizes)]
        blocks = [sum(kept[start:end]) for start, end in pairwise(self.block_edges)]
        return Usage(max(levels), levels[-1], max(kept, default=0), max(blocks, default=0))


def _rescale(size: int, lengths: Mapping[int, int]) -> int:
    factor = 1
    for prime, length in lengths.items():
        while size and size % prime == 0:
            size, factor = size // prime, factor * length
    return size * factor


class Hollow(TorchDispatchMode):
    """Gives a model on the meta device its zeros. As a context, it keeps them from being copied."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        tensors = [*model.parameters(), *model.buffers()]
        pages = mmap.mmap(-1, max(tensor.nbytes for tensor in tensors), access=mmap.ACCESS_COPY)
        self._zeros = torch.frombuffer(pages, dtype=torch.uint8)
        self._trace: Trace | None = None
        self._finalizers: dict[int, Any] = {}
        widths = {width for tensor in tensors for width in tensor.shape if width}
        primes = (n for n in count(_LEAST_PRIME) if all(n % d for d in range(2, n)))
        self.primes = list(islice((p for p in primes if all(w % p for w in widths)), 2))
        self.fill(model)

    def fill(self, model: nn.Module) -> None:
        """Replace every meta tensor by a view of the zeros. Call it again after adding adapters."""
        vars(model)["is_hollow"] = True
        filled: dict[Tensor, Tensor] = {}
        for module in model.modules():
            for name, tensor in _own_tensors(module):
                if tensor.is_meta and tensor not in filled:
                    view = self._like(tensor, tensor.dtype)
                    is_weight = isinstance(tensor, nn.Parameter)
                    filled[tensor] = nn.Parameter(view, tensor.requires_grad) if is_weight else view
                if tensor.is_meta:
                    setattr(module, name, filled[tensor])

    @contextmanager
    def tracing(self, blocks: Iterable[nn.Module] = ()) -> Iterator[Trace]:
        """Record allocations. The caller must still hold the pass's result when this ends."""
        self._trace = trace = Trace()
        with ExitStack() as stack:
            for block in blocks:
                for register in (block.register_forward_pre_hook, block.register_forward_hook):
                    stack.enter_context(
                        register(lambda *_: trace.block_edges.append(len(trace.sizes)))
                    )
            stack.callback(self._stop_tracing)
            with self:
                yield trace

    def __torch_dispatch__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = [value for value in args if isinstance(value, Tensor)]
        if function in _COPIES and self._is_zeros(inputs[0]):
            dtype = kwargs.get("dtype") or inputs[0].dtype
            if inputs[0].numel() * dtype.itemsize <= len(self._zeros):
                return self._like(inputs[0], dtype)
        if function is aten.uniform_.default:  # to tie a head, peft first draws a new one
            return inputs[0]
        if (
            function is aten.copy_.default
            and inputs[0].dtype == torch.uint8
            and self._is_zeros(inputs[-1])
        ):
            return inputs[0]  # a deep copy of a buffer would fill a copy of the whole block
        if function is aten.baddbmm.default and self._is_zeros(inputs[0]):  # adapted experts
            return self._like(inputs[0], inputs[0].dtype)
        if function in _PRODUCTS and any(map(self._is_zeros, inputs[-2:])):
            left, right = inputs[-2:]
            result = left.new_zeros(*left.shape[:-1], right.shape[-1])
        else:
            result = function(*args, **kwargs)
        if self._trace is not None:
            given = {id(tensor.untyped_storage()) for tensor in inputs}
            for output in result if isinstance(result, tuple | list) else [result]:
                if isinstance(output, Tensor) and id(output.untyped_storage()) not in given:
                    self._note(output.untyped_storage(), self._trace)
        return result

    def _note(self, storage: Any, trace: Trace) -> None:
        known = self._finalizers.get(id(storage))
        if known is None or not known.alive:
            at = len(trace.sizes)
            trace.sizes.append(storage.nbytes())
            trace.events.append((at, 1))
            self._finalizers[id(storage)] = weakref.finalize(storage, trace.events.append, (at, -1))

    def _stop_tracing(self) -> None:
        for finalizer in self._finalizers.values():
            finalizer.detach()
        self._trace, self._finalizers = None, {}

    def _is_zeros(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() == self._zeros.data_ptr()

    def _like(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        # Not a view, which would share its version counter with every other weight.
        strides = torch.empty(tensor.shape, device="meta").stride()
        return torch.empty(0, dtype=dtype).set_(
            self._zeros.untyped_storage(), 0, tensor.shape, strides
        )


def is_hollow(model: nn.Module) -> bool:
    return "is_hollow" in vars(model)


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    options: Any = {"recurse": False, "remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]
