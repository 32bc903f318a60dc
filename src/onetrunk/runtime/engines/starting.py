"""From a way to build a network to that network on the planned engine."""

from collections.abc import Callable, Mapping
from typing import Any, Generic

from onetrunk import ranks
from onetrunk.errors import TrainingError
from onetrunk.model.root import Root
from onetrunk.model.weights import Held
from onetrunk.ops.precision import Numerics
from onetrunk.ranks.joining import require_group
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.config import OptimizerConfig
from onetrunk.runtime.engines.arrival import Arrival, Built
from onetrunk.runtime.engines.base import Engine
from onetrunk.runtime.engines.residence import Residence
from onetrunk.runtime.engines.zero_settings import zero_settings


class Loaded(Generic[Built]):
    """A model in every process, whole or on its way into shards."""

    def __init__(
        self, build: Callable[[Numerics], Built], numerics: Numerics, sharded: bool, is_given: bool
    ) -> None:
        self._arrival = None
        if sharded:
            require_group(numerics.device)
            self._arrival = Arrival(build, numerics, is_given)
        self.built = self._arrival.built if self._arrival else build(numerics)
        self._network: Any = self.built.network
        if is_given and not sharded:  # a script may have drawn other weights in each process
            for weight in self._network.parameters():
                weight.data = ranks.from_first(weight.data.contiguous())

    def frozen(self, on_host: bool) -> Residence:
        """For a model that never trains, which needs nothing of DeepSpeed."""
        return self._fsdp_shards(on_host) if self._arrival else Residence(self._network)

    def engine(self, config: OptimizerConfig, budget: Budget) -> Engine:
        planned = budget.plan.engine, ranks.world.count
        if planned[0] == "none":
            return Engine(Residence(self._network), config, budget)
        require_group(budget.forecast.hardware.device)
        engine = self._distributed(self._network, config, budget)
        if engine.running != planned:
            raise TrainingError(f"The engine and world size are {engine.running}, not {planned}.")
        return engine

    def on_first(self, weights: Mapping[str, Held], use: Callable[[Built], None]) -> None:
        """The first process gets the model with at least these weights whole, as for saving."""
        whole: Any = self._arrival.whole_copy(weights) if self._arrival else self.built
        ranks.by_first(lambda: use(whole))

    # The engines are imported late, since that takes seconds.

    def _distributed(self, network: Root, config: OptimizerConfig, budget: Budget) -> Engine:
        if budget.plan.engine == "ddp":
            from onetrunk.runtime.engines.ddp import DDP

            return DDP(Residence(network), config, budget)
        if budget.plan.engine == "fsdp":
            from onetrunk.runtime.engines.fsdp import FSDP

            return FSDP(self._fsdp_shards("weights" in budget.plan.offload), config, budget)
        from onetrunk.runtime.engines.zero import Partitioned, ZeRO, ZeroShards, use_group

        use_group()
        settings = zero_settings(budget.forecast)
        if self._arrival is None:
            return ZeRO(Partitioned(network), config, budget, settings)
        return ZeRO(ZeroShards(network, self._arrival.deliver, settings), config, budget, settings)

    def _fsdp_shards(self, on_host: bool) -> Residence:
        from onetrunk.runtime.engines.fsdp import FsdpShards

        assert self._arrival is not None
        return FsdpShards(self._network, self._arrival.deliver, on_host)
