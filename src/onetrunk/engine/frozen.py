"""Placing a model that never trains: beside the policy, in shards, on the host or elsewhere."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch

from onetrunk.core.errors import UsageError
from onetrunk.core.ops.precision import Numerics, Precision
from onetrunk.engine import ranks
from onetrunk.engine.backends.load import Built, LoadedModel
from onetrunk.engine.config import FrozenModelConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.hardware import device_named, is_present
from onetrunk.engine.memory.offload import OffloadedWeights
from onetrunk.model.loading.source import ModelSource

Result = TypeVar("Result")


def frozen_numerics(
    config: FrozenModelConfig, policy_device: torch.device, policy_precision: Precision
) -> Numerics:
    device = device_named(config.device, policy_device)
    return Numerics.of(device, config.precision or policy_precision, config.quantization)


class FrozenModel(Generic[Built]):
    built: Built  # after `load`, in the processes that hold it

    def __init__(
        self, key: str, config: FrozenModelConfig, source: ModelSource, policy_device: torch.device
    ) -> None:
        self._key = key
        self._config = config
        self._source = source
        self._policy_device = policy_device
        # With a device of its own, the first process's copy serves all.
        self.is_divided = config.device in (None, "cuda")
        is_away = device_named(config.device, policy_device) != policy_device
        self.runs_elsewhere: bool = ranks.all_gather(is_away)[0]

    def numerics(self, policy_precision: Precision) -> Numerics:
        asked = frozen_numerics(self._config, self._policy_device, policy_precision)
        return self._source.as_stored(asked, None)

    @property
    def can_move(self) -> bool:
        """Whether it can be offloaded or sharded."""
        is_whole = not self.numerics("auto").quantization  # its scales would stay behind
        return is_whole and self.is_divided and not self.runs_elsewhere

    def load(
        self, build: Callable[[Numerics], Built], budget: Budget, policy_precision: Precision
    ) -> None:
        self._budget = budget
        if not (self.is_divided or ranks.world.is_first):
            return
        numerics = self.numerics(policy_precision)
        if not is_present(numerics.device):
            raise UsageError(f"{self._key}.device: this machine has no {numerics.device}.")
        is_sharded = self.can_move and budget.plan.is_sharded
        waits = self.can_move and "rewards" in budget.plan.offload
        loaded = LoadedModel(build, numerics, is_sharded, is_given=False)
        self.built, self._weight_store = loaded.built, loaded.frozen(on_host=waits)
        parked = self.built.network.parameters() if waits and not is_sharded else ()
        self._weights = OffloadedWeights(parked, self._policy_device)

    def read(
        self, shares: Sequence[list[int]], work: Callable[[list[int]], Result]
    ) -> list[tuple[list[int], Result]]:
        """Call `work` on each process's share of some rows, or on all if it is not divided."""

        @torch.no_grad()
        def visit(rows: list[int]) -> Result:
            with self._weights.visiting():
                return work(rows)

        if self.is_divided:
            return self._weight_store.read(self._budget, "scoring", shares, visit)
        rows = sorted(row for share in shares for row in share)
        return [(rows, self._budget.attempt("scoring", partial(visit, rows)))]
