"""DistributedDataParallel: a whole copy in every process, and one sum of gradients a batch."""

from contextlib import nullcontext
from functools import cached_property

import torch
from torch.nn.parallel import DistributedDataParallel

from onetrunk.model.root import Pass, Result
from onetrunk.runtime.engines.base import Engine


class DDP(Engine):
    @property
    def running(self) -> tuple[str, int]:
        return "ddp", self._wrapped.process_group.size()

    @cached_property
    def _wrapped(self) -> DistributedDataParallel:
        for table in self._tables:  # DDP would sum them apart, and only on a CPU, if sparse
            table.weight.grad = torch.zeros_like(table.weight)
        return DistributedDataParallel(
            self._network,
            init_sync=False,
            broadcast_buffers=False,
            find_unused_parameters=True,  # as the vision tower of a model that reads only text
            gradient_as_bucket_view=True,
        )

    def discard_gradient(self) -> None:
        """Gradients stay in DDP's buckets, or each pass would make a second set beside those."""
        self._optimizer.zero_grad(set_to_none=False)

    def _learning_pass(self, work: Pass[Result]) -> Result:
        wrapped = self._wrapped
        with nullcontext() if self._is_last_pass else wrapped.no_sync(), self._sparse_tables():
            return wrapped(work)

    def _update_weights(self, gradient_factor: float) -> None:
        gradients = [weight.grad for weight in self._parameters]
        super()._update_weights(gradient_factor)
        for weight, gradient in zip(self._parameters, gradients, strict=True):
            weight.grad = gradient  # an offloaded optimizer lets go of them
