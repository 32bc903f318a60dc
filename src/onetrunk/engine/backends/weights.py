"""Where a network's weights are, and passes without gradients that the processes divide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from onetrunk.engine import ranks
from onetrunk.engine.memory.budget import Budget, Work
from onetrunk.engine.ranks.collectives import BrokenOff, in_step
from onetrunk.model.loading.weights import Held
from onetrunk.model.network.network import Network
from onetrunk.model.patches.reroute import blocks_in

Result = TypeVar("Result")

_DONE, _FAILED = -1, -2  # in place of the number of a block


class WeightStore:
    """Gives access to a network's weights when every rank has them all."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def weights(self) -> dict[str, Held]:
        return {name: self.held(weight) for name, weight in self.network.named_parameters()}

    def held(self, weight: nn.Parameter) -> Held:
        return weight

    def read(
        self,
        budget: Budget,
        kind: Work,
        shares: Sequence[list[int]],
        work: Callable[[list[int]], Result],
    ) -> list[tuple[list[int], Result]]:
        """Call `work` on this process's share of some rows, and return the results of all."""
        with self.reading(budget):
            share = shares[ranks.world.rank]
            own = [budget.attempt(kind, partial(work, share))] if share else []
        results = zip(shares, ranks.all_gather(own), strict=True)
        return [(share, result) for share, found in results for result in found]

    @contextmanager
    def reading(self, budget: Budget, keep: Sequence[nn.Module] = ()) -> Iterator[None]:
        """Allow passes without gradients, of any number in each process. An error ends them all.

        Sharded weights in the modules to `keep` are gathered once, and not for every pass.
        """
        with (
            ranks.world.pulse.working(),
            budget.unsplittable("while gathering weights"),
            sharing_errors(),
            self._reading(keep),
            torch.no_grad(),
            self._counting_passes(),
        ):
            yield

    def _counting_passes(self) -> AbstractContextManager[Any]:
        """Count each forward pass for the watchdog, since one call may read many batches."""
        model = self.network.get_submodule("model")
        return model.register_forward_pre_hook(lambda *_: ranks.world.pulse.count_pass())

    def _reading(self, keep: Sequence[nn.Module]) -> AbstractContextManager[None]:
        return nullcontext()


class Shards(WeightStore, ABC):
    """Each process has a part of every weight, and a block is whole only while it runs.

    All must gather the same block at the same time, although they sample different numbers of
    batches and tokens. So before each block, a process says which one it needs. All gather one
    of those, and a process that is done goes on helping. The code of a pass knows nothing of it.

    A snapshot's own weights outside the blocks, such as the reference's embedding, are asked for
    in the same way, so an update never gathers them.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.blocks = running_blocks(network)
        self.snapshots: list[nn.Module] = []
        self._whole_snapshots: set[int] = set()
        self._until_done = ExitStack()
        self._is_reading = False
        self._last_gathered = -1
        if isinstance(network, Network):
            for twin in filter(None, (network.reference, network.mask_policy)):
                self._add_snapshot(twin, set(network.policy.parameters()))
        network.register_forward_hook(self._end_pass)

    def _add_snapshot(self, twin: nn.Module, shared: set[nn.Parameter]) -> None:
        """Have a twin's own weights outside the blocks gathered when a module first needs them."""
        own = set(weights_outside(twin, set(self.blocks))) - shared
        fetch = partial(self._fetch_snapshot, len(self.blocks) + len(self.snapshots))
        for module in twin.modules():
            if not own.isdisjoint(module.parameters()):
                module.register_forward_pre_hook(fetch, prepend=True)
        if own:
            self.snapshots.append(twin)

    @abstractmethod
    def _gathering_outside(self) -> AbstractContextManager[None]:
        """Gather the weights outside the blocks. The engine itself gathers nothing meanwhile."""

    @abstractmethod
    def _gathering_block(self, block: nn.Module) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _gathering_snapshot(self, twin: nn.Module) -> AbstractContextManager[None]: ...

    @contextmanager
    def _reading(self, keep: Sequence[nn.Module]) -> Iterator[None]:
        kept = {module for part in keep for module in part.modules()}
        with ExitStack() as whole, ExitStack() as running:
            _enter(whole, self._gathering_outside())
            for number, block in enumerate(self.blocks):
                if block in kept:
                    _enter(whole, self._gathering_block(block))
                    continue
                fetch = partial(self._fetch, number, running)
                whole.enter_context(block.register_forward_pre_hook(fetch, prepend=True))
                whole.enter_context(block.register_forward_hook(lambda *_: running.close()))
            if not kept:
                whole.enter_context(without_cached_casts())
            whole.enter_context(self._until_done)
            whole.callback(setattr, self, "_is_reading", False)
            self._is_reading = True
            try:
                yield
            except BrokenOff:
                raise
            except BaseException:
                if ranks.world.is_in_step:
                    ranks.all_gather_int(_FAILED)
                raise
            self._help_until(_DONE)

    def _fetch(self, number: int, running: ExitStack, *_: object) -> None:
        self._help_until(number)
        _enter(running, self._gathering_block(self.blocks[number]))

    def _fetch_snapshot(self, number: int, *_: object) -> None:
        if number not in self._whole_snapshots:
            if self._is_reading:
                self._help_until(number)
            self._keep_snapshot(number)

    def _keep_snapshot(self, number: int) -> None:
        """Gather a snapshot's weights. Helpers keep them too, so all agree on what is whole."""
        twin = self.snapshots[number - len(self.blocks)]
        _enter(self._until_done, self._gathering_snapshot(twin))
        self._whole_snapshots.add(number)
        self._until_done.callback(self._whole_snapshots.remove, number)

    def _end_pass(self, *_: object) -> None:
        if not self._is_reading:
            self._until_done.close()

    def _help_until(self, wanted: int) -> None:
        while (number := self._choose_block(ranks.all_gather_int(wanted))) != wanted:
            if number >= len(self.blocks):
                self._keep_snapshot(number)
                continue
            with in_step(), self._gathering_block(self.blocks[number]):
                pass

    def _choose_block(self, wanted: list[int]) -> int:
        """Choose the nearest wanted block ahead, so that ranks that are out of step meet again."""
        if _FAILED in wanted:
            raise BrokenOff
        after, count = self._last_gathered + 1, len(self.blocks) + len(self.snapshots)
        self._last_gathered = min(
            (number for number in wanted if number != _DONE),
            key=lambda number: (number - after) % count,
            default=_DONE,
        )
        return self._last_gathered


@contextmanager
def sharing_errors() -> Iterator[None]:
    """If the block fails in one process, raise its error in all."""
    failures: list[BaseException] = []

    def report() -> None:
        if failures:
            raise failures.pop()

    try:
        yield
    except BaseException as error:
        failures.append(error)
    ranks.on_every_rank(report)


def _enter(stack: ExitStack, gathering: AbstractContextManager[None]) -> None:
    with in_step():
        stack.enter_context(gathering)


def running_blocks(network: nn.Module) -> list[nn.Module]:
    """Return the blocks that have weights and are called, which a mere container is not."""
    return [
        block
        for block in blocks_in(network)
        if type(block).forward is not nn.Module.forward and list(block.parameters())
    ]


def weights_outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Parameter]:
    """Yield a module's weights that are in none of these blocks. A tied one comes twice."""
    if module not in blocks:
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from weights_outside(child, blocks)


def without_cached_casts() -> AbstractContextManager[None]:
    """Turn off autocast's cache, which would keep a 16-bit copy of every block that has run."""
    return torch.autocast(ranks.world.device.type, enabled=False, cache_enabled=False)
