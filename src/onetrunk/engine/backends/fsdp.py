"""FSDP2, with a unit for each block and each snapshot, and all other weights in the root's."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from onetrunk.core.errors import UsageError
from onetrunk.engine import ranks
from onetrunk.engine.backends.base import Engine
from onetrunk.engine.backends.weights import Shards, without_cached_casts
from onetrunk.engine.optimizer import MOMENTS, named_weights
from onetrunk.model.loading.weights import Held, Scattered
from onetrunk.model.network.network import Pass, Result, Root

Deliver = Callable[[Iterable[nn.Parameter]], None]


class FsdpShards(Shards):
    network: Any

    def __init__(self, network: Root, deliver: Deliver, on_host: bool) -> None:
        super().__init__(network)
        device = ranks.world.device
        self.mesh = init_device_mesh(device.type, (ranks.world.count,))
        place = CPUOffloadPolicy(pin_memory=device.type == "cuda") if on_host else OffloadPolicy()
        shard = partial(fully_shard, mesh=self.mesh, offload_policy=place)
        uses = Counter(module for block in self.blocks for module in block.modules())
        shared = _find_shared_weights(self.blocks)
        for block in self.blocks:
            deliver(block.parameters())
            # A weight can be in one unit only, and under LoRA a block shares most with its twins.
            for layer in _find_shared_layers(block, uses):
                if not isinstance(layer, FSDPModule):
                    shared.difference_update(layer.parameters())  # which would keep them whole
                    layer.register_forward_hook(_clone_output)
                    shard(layer)
            replicated = shared.intersection(block.parameters())
            if any(weight.requires_grad for weight in replicated):
                raise UsageError(
                    "distributed.engine: FSDP cannot train weights that several blocks share. "
                    "Use ddp or deepspeed."
                )
            shard(block, ignored_params=replicated)
        for twin in self.snapshots:
            deliver(twin.parameters())
            shard(twin, ignored_params=set(self.network.policy.parameters()))
        deliver(network.parameters())
        shard(network)
        if hasattr(network, "set_reduce_scatter_unused_params"):  # newer torch only
            self.network.set_reduce_scatter_unused_params(True)  # an expert may get no rows here
        with torch.no_grad():
            network(_Nothing())  # FSDP takes the first module that runs for the root
        self._reshard()

    def held(self, weight: nn.Parameter) -> Held:
        return as_scattered(weight) if isinstance(weight, DTensor) else weight

    @contextmanager
    def _gathering_outside(self) -> Iterator[None]:
        self.network.set_reshard_after_forward(False)
        try:
            self.network.unshard()
            yield
        finally:
            self._reshard()

    def _reshard(self) -> None:
        self.network.set_reshard_after_forward(True)
        for unit in _units(self.network):
            unit.reshard()
        # The backward pass begins with the head, so the root stays whole for it.
        self.network.set_reshard_after_forward(False, recurse=False)

    def _gathering_block(self, block: nn.Module) -> AbstractContextManager[None]:
        return _gathering(_units(block))

    def _gathering_snapshot(self, twin: nn.Module) -> AbstractContextManager[None]:
        return _gathering(_units(twin)[:1])


class FSDP(Engine):
    weight_store: FsdpShards

    @property
    def running(self) -> tuple[str, int]:
        return "fsdp", self.weight_store.mesh.size()

    def _training_forward(self, work: Pass[Result]) -> Result:
        with without_cached_casts():
            return self._network(work)

    def _gradients(self) -> list[Tensor]:
        gradients: list[Any] = super()._gradients()
        return [gradient.to_local() for gradient in gradients]

    def _gradient_norm(self) -> float:
        return math.hypot(*ranks.all_gather(super()._gradient_norm()))

    @property
    def _parks_optimizer(self) -> bool:
        return False  # it is wherever the shards are

    def _optimizer_state(self) -> dict[str, Held]:
        return {
            f"{name}/{entry}": as_scattered(value) if entry in MOMENTS else value
            for name, weight in named_weights(self._optimizer).items()
            for entry, value in sorted(self._optimizer.state.get(weight, {}).items())
        }

    def _load_optimizer_state(self, stored: Mapping[str, Tensor]) -> None:
        for name, weight in named_weights(self._optimizer).items():
            if f"{name}/step" in stored:
                state = {entry: torch.zeros_like(weight) for entry in MOMENTS}
                for entry, moment in state.items():
                    as_scattered(moment).copy_(stored[f"{name}/{entry}"])
                step = stored[f"{name}/step"].to(weight.device, copy=True)
                self._optimizer.state[weight] = {"step": step, **state}


def as_scattered(tensor: Any) -> Scattered:
    def read() -> Tensor:
        return tensor.detach().to(ranks.world.device).full_tensor()

    def write(whole: Tensor) -> None:
        parted = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.detach().to_local().copy_(parted.to_local())

    return Scattered(tensor.shape, tensor.dtype, tensor.requires_grad, read, write)


class _Nothing:
    def run(self, network: Root) -> None:
        pass


def _clone_output(_layer: nn.Module, _inputs: Any, output: Any) -> Any:
    """Clone a layer's output, since an in-place change would take FSDP's hook off a view."""
    return output.clone() if isinstance(output, Tensor) and output.requires_grad else output


@contextmanager
def _gathering(units: list[FSDPModule]) -> Iterator[None]:
    for unit in units:
        unit.unshard()
    try:
        yield
    finally:
        for unit in units:
            unit.reshard()


def _units(module: nn.Module) -> list[FSDPModule]:
    return [part for part in module.modules() if isinstance(part, FSDPModule)]


def _find_shared_weights(blocks: list[nn.Module]) -> set[nn.Parameter]:
    uses = Counter(weight for block in blocks for weight in block.parameters())
    return {weight for weight, count in uses.items() if count > 1}


def _find_shared_layers(module: nn.Module, uses: Counter[nn.Module]) -> Iterator[nn.Module]:
    """Yield the outermost shared layers that hold a matrix. Norms are too small to shard."""
    for child in module.children():
        if uses[child] == 1 or type(child).forward is nn.Module.forward:
            yield from _find_shared_layers(child, uses)
        elif any(weight.ndim > 1 for weight in child.parameters()):
            yield child
