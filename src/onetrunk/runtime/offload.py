"""Tensors that wait in host memory while they are idle."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

OPTIMIZER_PIECES = 16  # an offloaded optimizer steps through this many groups of weights


def to_host(tensor: Tensor) -> Tensor:
    return tensor.cpu()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device)


def park(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.data = to_host(tensor.data)


def fetch(tensors: Iterable[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        tensor.data = to_device(tensor.data, device)


class Parked:
    """Weights that no pass changes. The host keeps its copy, so they travel one way only."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self._tensors = list(tensors)
        self._device = device
        park(self._tensors)

    @contextmanager
    def visiting(self) -> Iterator[None]:
        on_host = [tensor.data for tensor in self._tensors]
        try:
            fetch(self._tensors, self._device)
            yield
        finally:
            for tensor, data in zip(self._tensors, on_host, strict=True):
                tensor.data = data


def own_weights(twin: nn.Module | None, policy: nn.Module) -> list[nn.Parameter]:
    shared = set(policy.parameters())
    return [] if twin is None else [p for p in twin.parameters() if p not in shared]
