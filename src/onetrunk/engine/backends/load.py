"""Loading a network onto the planned engine.

Under sharding no device, and only the first process, holds the whole model. That process prepares
it on its host exactly as it would alone. The others get its modules without their weights, and
then each block's weights at the moment when the block is sharded.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from onetrunk.core.errors import TrainingError
from onetrunk.core.ops.precision import Numerics
from onetrunk.engine import ranks
from onetrunk.engine.backends.base import Engine
from onetrunk.engine.backends.weights import WeightStore
from onetrunk.engine.backends.zero_settings import zero_settings
from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.hardware import release_unused
from onetrunk.engine.ranks.join import require_group
from onetrunk.model.loading.weights import Held
from onetrunk.model.network.network import Root


class HasNetwork(Protocol):
    @property
    def network(self) -> nn.Module: ...


Built = TypeVar("Built", bound=HasNetwork)


class ShardLoader(Generic[Built]):
    def __init__(
        self, build: Callable[[Numerics], Built], numerics: Numerics, is_given: bool
    ) -> None:
        """A model that `is_given` as an object is in every process already."""
        self._device = numerics.device
        builds = ranks.world.is_first or is_given
        built: list[Built] = []

        def outline() -> bytes:
            if builds:
                with _on_all_threads():
                    built.append(build(numerics.on_host()))
            file = io.BytesIO()
            if ranks.world.is_first:
                _Outliner(file, built[0].network).dump(built[0])
            return file.getvalue()

        self._outline = ranks.on_every_rank(outline)[0]
        self.built: Built = built[0] if builds else _Filler(self._outline, {}).load()
        self._waiting = set(self.built.network.parameters())
        for buffer in self.built.network.buffers():
            buffer.data = buffer.data.to(self._device)

    def deliver(self, weights: Iterable[nn.Parameter]) -> None:
        """Broadcast these weights from rank 0, whole and onto the device."""
        for weight in weights:
            if weight in self._waiting:
                self._waiting.remove(weight)
                whole = torch.empty(weight.shape, dtype=weight.dtype, device=self._device)
                weight.data = ranks.broadcast(whole.copy_(weight.data))

    def gather_copy(self, weights: Mapping[str, Held]) -> Built | None:
        """Rebuild the model on rank 0's host, with these weights and no others."""
        whole = {}
        for name, weight in weights.items():
            gathered = weight.detach()
            if ranks.world.is_first:
                whole[name] = gathered.cpu()
        return _Filler(self._outline, whole).load() if ranks.world.is_first else None


# Not classes in a function: those live until a full collection, and would keep every weight whole.


class _Outliner(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a model with a description in place of each of its network's weights."""

    def __init__(self, file: io.BytesIO, network: nn.Module) -> None:
        super().__init__(file)
        self._names = {id(weight): name for name, weight in network.named_parameters()}

    def persistent_id(self, value: Any) -> Any:
        name = self._names.get(id(value))
        return name and (name, value.shape, value.dtype, value.requires_grad)


class _Filler(pickle.Unpickler):
    """Unpickles an outline with these values. The other weights get a shape without memory."""

    def __init__(self, outline: bytes, values: Mapping[str, Tensor]) -> None:
        super().__init__(io.BytesIO(outline))
        self._values = values
        self._weights: dict[str, nn.Parameter] = {}

    def persistent_load(self, description: Any) -> nn.Parameter:
        name, shape, dtype, trains = description
        value = self._values.get(name, torch.zeros((), dtype=dtype).expand(shape))
        return self._weights.setdefault(name, nn.Parameter(value, trains))


@contextmanager
def _on_all_threads() -> Iterator[None]:
    """Borrow the CPU threads of the ranks that wait."""
    own = torch.get_num_threads()
    torch.set_num_threads(own * ranks.world.on_this_machine)
    try:
        yield
    finally:
        torch.set_num_threads(own)


class LoadedModel(Generic[Built]):
    """A model in every process, whole or on its way into shards."""

    def __init__(
        self, build: Callable[[Numerics], Built], numerics: Numerics, sharded: bool, is_given: bool
    ) -> None:
        self._shard_loader = None
        if sharded:
            require_group(numerics.device)
            self._shard_loader = ShardLoader(build, numerics, is_given)
        self.built = self._shard_loader.built if self._shard_loader else build(numerics)
        self._network: Any = self.built.network
        if is_given and not sharded:  # a script may have drawn other weights in each process
            for weight in self._network.parameters():
                weight.data = ranks.broadcast(weight.data.contiguous())

    def frozen(self, on_host: bool) -> WeightStore:
        """Return the weight store of a model that never trains, and so needs no DeepSpeed."""
        return self._shard_with_fsdp(on_host) if self._shard_loader else WeightStore(self._network)

    def engine(self, config: OptimizerConfig, budget: Budget) -> Engine:
        planned = budget.plan.engine, ranks.world.count
        if planned[0] == "none":
            return Engine(WeightStore(self._network), config, budget)
        require_group(budget.forecast.hardware.device)
        engine = self._build_distributed(self._network, config, budget)
        if engine.running != planned:
            raise TrainingError(f"The engine and world size are {engine.running}, not {planned}.")
        return engine

    def on_rank_zero(self, weights: Mapping[str, Held], use: Callable[[Built], None]) -> None:
        """Call `use` on rank 0, with a model in which at least these weights are whole."""
        whole: Any = self._shard_loader.gather_copy(weights) if self._shard_loader else self.built
        ranks.on_rank_zero(lambda: use(whole))
        if self._shard_loader:
            whole = None
            release_unused(ranks.world.device)  # the copy's modules may refer to themselves

    # The engines are imported late, since that takes seconds.

    def _build_distributed(self, network: Root, config: OptimizerConfig, budget: Budget) -> Engine:
        if budget.plan.engine == "ddp":
            from onetrunk.engine.backends.ddp import DDP

            return DDP(WeightStore(network), config, budget)
        if budget.plan.engine == "fsdp":
            from onetrunk.engine.backends.fsdp import FSDP

            return FSDP(self._shard_with_fsdp("weights" in budget.plan.offload), config, budget)
        from onetrunk.engine.backends.zero import Partitioned, ZeRO, ZeroShards, use_group

        use_group()
        settings = zero_settings(budget.forecast)
        if self._shard_loader is None:
            return ZeRO(Partitioned(network), config, budget, settings)
        return ZeRO(
            ZeroShards(network, self._shard_loader.deliver, settings), config, budget, settings
        )

    def _shard_with_fsdp(self, on_host: bool) -> WeightStore:
        from onetrunk.engine.backends.fsdp import FsdpShards

        assert self._shard_loader is not None
        return FsdpShards(self._network, self._shard_loader.deliver, on_host)
