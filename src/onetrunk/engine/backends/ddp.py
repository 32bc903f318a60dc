"""DistributedDataParallel: a whole copy in every process, and one sum of gradients a batch."""

import inspect
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from onetrunk.engine import ranks
from onetrunk.engine.backends.base import Engine
from onetrunk.model.network.network import Pass, Result, Root

# torch has renamed this option within the supported versions.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}


class _WithSpare(nn.Module):
    """Adds an unused weight, since DDP prints a long warning if its search for one finds none."""

    def __init__(self, network: Root) -> None:
        super().__init__()
        self.network = network
        self.spare = nn.Parameter(torch.zeros(1, device=ranks.world.device))

    def forward(self, work: Pass[Result]) -> Result:
        return self.network(work)


class DDP(Engine):
    @property
    def running(self) -> tuple[str, int]:
        return "ddp", self._wrapped.process_group.size()

    @cached_property
    def _wrapped(self) -> DistributedDataParallel:
        return DistributedDataParallel(
            _WithSpare(self._network),
            init_sync=False,
            find_unused_parameters=True,  # as the vision tower of a model that reads only text
            gradient_as_bucket_view=True,
            **_NO_BUFFERS,
        )

    def discard_gradient(self) -> None:
        """Zero the gradients in DDP's buckets, or each pass would allocate a second set."""
        self._optimizer.zero_grad(set_to_none=False)

    def _training_forward(self, work: Pass[Result]) -> Result:
        wrapped = self._wrapped
        with nullcontext() if self._is_last_pass else wrapped.no_sync(), self._sums.in_use():
            return wrapped(work)

    def _update_weights(self, gradient_factor: float) -> None:
        gradients = [weight.grad for weight in self._parameters]
        super()._update_weights(gradient_factor)
        for weight, gradient in zip(self._parameters, gradients, strict=True):
            weight.grad = gradient  # an offloaded optimizer lets go of them
