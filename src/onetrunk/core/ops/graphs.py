"""Repeating a step as a CUDA graph: one launch, where Python would make hundreds."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

StepFunction = Callable[[], None]

# Their result, or its shape, has to reach the host.
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class NotReplayableError(RuntimeError):
    pass


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class CudaGraph:
    """Calls `step` once, and from then on repeats its kernels.

    So all that changes from call to call must be in tensors that `step` changes in place.
    """

    def __init__(self, step: StepFunction, device: torch.device) -> None:
        self._step = step
        self._device = device
        self._replay: StepFunction | None = None

    def __call__(self) -> None:
        if self._replay is not None:
            return self._replay()
        try:
            self._replay = run_and_record(self._step, self._device)
        except RuntimeError as error:  # out of memory too: a graph needs room of its own
            raise NotReplayableError(str(error).partition("\n")[0]) from error


def run_and_record(step: StepFunction, device: torch.device) -> StepFunction:
    graph = torch.cuda.CUDAGraph()
    side, main = _side_stream(device), torch.cuda.current_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            step()  # libraries make their workspaces here, which they cannot while recording
            # Other threads may go on using the GPU, as NCCL's and a reward function's do.
            recording = torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local")
            with recording, RefusingToWait():
                step()
    finally:
        main.wait_stream(side)
    return graph.replay


@cache
def _side_stream(device: torch.device) -> Any:
    """Return the device's one side stream, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


class RefusingToWait(TorchDispatchMode):
    """Raises on a host sync during capture, before CUDA's own error can corrupt its state."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise compiled code would run uncompiled under this mode

    def __torch_dispatch__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if waits(function, args, kwargs):
            raise NotReplayableError(f"{function} makes the host wait for the device")
        return function(*args, **kwargs)


def waits(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if function.overloadpacket in _INDEXING:
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            return True
    elif _WAITING_TAGS.intersection(function.tags):
        return True
    copies = function.overloadpacket in (aten._to_copy, aten.copy_)
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    # A single number on the host is passed to a kernel as an argument.
    places = {tensor.device.type for tensor in tensors if tensor.ndim or copies}
    if copies and kwargs.get("device") is not None:
        places.add(kwargs["device"].type)
    return len(places) > 1
