"""Results and errors that every process gets, so that all go the same way."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DistError

from onetrunk.core.errors import TrainingError, UsageError, as_echo
from onetrunk.engine.ranks.watchdog import Failure
from onetrunk.engine.ranks.world import world

Result = TypeVar("Result")

_SHARED = "_onetrunk_is_shared"
_BROKEN_CONNECTION = ("closed by peer", "reset by peer", "broken pipe")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return super().reducer_override(value)
        # A copy of its own elements, since a view would be sent with all that it is a view of.
        flat = value.detach().reshape(-1).cpu().clone(memory_format=torch.contiguous_format)
        data = flat.view(torch.uint8).numpy()
        return _rebuild_tensor, (data, value.dtype, value.shape, value.is_cpu)


def _rebuild_tensor(data: Any, dtype: torch.dtype, shape: torch.Size, is_cpu: bool) -> Tensor:
    tensor = torch.tensor(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)
    return tensor.view(shape).to("cpu" if is_cpu else world.device)


def all_gather(value: Result) -> list[Result]:
    """Returns every process's value, by rank. Tensors arrive on the receiver's own device."""
    if world.is_alone:
        return [value]
    _Pickler(file := io.BytesIO()).dump(value)
    received: list[Any] = [None] * world.count
    with world.pulse.waiting():
        dist.all_gather_object(received, file.getvalue(), world.control)
    return [value if at == world.rank else pickle.loads(data) for at, data in enumerate(received)]


def all_gather_int(number: int) -> list[int]:
    """Gathers one integer from each process, in a fraction of `all_gather`'s time."""
    if world.is_alone:
        return [number]
    received = list(torch.zeros(world.count, 1, dtype=torch.long))
    with world.pulse.waiting():
        dist.all_gather(received, torch.tensor([int(number)]), world.control)
    return torch.cat(received).tolist()


def broadcast(tensor: Tensor) -> Tensor:
    """Overwrites a tensor with the first process's."""
    if not world.is_alone and tensor.numel():
        group = world.control if tensor.is_cpu else None
        with world.pulse.waiting():
            dist.broadcast(tensor.detach().view(-1).view(torch.uint8), 0, group)
    return tensor


def all_sum(tensor: Tensor) -> Tensor:
    """Overwrites a tensor with the sum of every process's."""
    if not world.is_alone:
        with world.pulse.waiting():
            dist.all_reduce(tensor, group=world.control if tensor.is_cpu else None)
    return tensor


def all_to_all(parcels: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """Sends each process its tensors and returns those from each, from device to device."""
    labels = all_gather([[(t.dtype, t.shape) for t in parcel] for parcel in parcels])
    if not any(parcel for sender in labels for parcel in sender):
        return [[] for _ in parcels]
    coming = [sender[world.rank] for sender in labels]
    sizes = [[dtype.itemsize * prod(shape) for dtype, shape in parcel] for parcel in coming]
    nothing = torch.empty(0, dtype=torch.uint8, device=world.device)
    sent = torch.cat([nothing, *(t.reshape(-1).view(torch.uint8) for p in parcels for t in p)])
    received = nothing.new_empty(sum(map(sum, sizes)))
    sent_sizes = [sum(tensor.nbytes for tensor in parcel) for parcel in parcels]
    with world.pulse.waiting():
        dist.all_to_all_single(received, sent, list(map(sum, sizes)), sent_sizes)
    pieces = iter(received.split([size for parcel in sizes for size in parcel]))
    return [
        [next(pieces).clone().view(dtype).view(shape) for dtype, shape in parcel]
        for parcel in coming
    ]


class BrokenOff(Exception):
    """Ends a process's work because another's has failed. `on_every_rank` raises that error."""


def on_every_rank(work: Callable[[], Result]) -> list[Result]:
    """Runs the work in every process and returns all results. An error in one is raised in all."""
    if world.is_alone:
        return [work()]
    own, result, failure = None, None, None
    try:
        result = work()
    except BrokenOff:
        pass
    except BaseException as error:
        if _is_broken_connection(error) or not world.is_in_step:
            raise
        own, failure = error, Failure.of(world.rank, error)
    outcomes: list[tuple[Any, Failure | None]] = all_gather((result, failure))
    for _, failure in outcomes:
        if failure is not None:
            shared = own if own and failure.rank == world.rank else as_echo(failure.as_error())
            setattr(shared, _SHARED, True)
            raise shared
    return [result for result, _ in outcomes]


def on_rank_zero(work: Callable[[], Result]) -> Result:
    """Runs the work in the first process, and gives its result or its error to all."""
    results: list[Any] = on_every_rank(lambda: work() if world.is_first else None)
    return results[0]


def tensor_on_rank_zero(work: Callable[[], Tensor]) -> Tensor:
    """Makes a large host tensor in the first process, and broadcasts it without pickling."""
    made: list[Tensor] = []

    def describe() -> tuple[torch.Size, torch.dtype]:
        made.append(tensor := work())
        return tensor.shape, tensor.dtype

    shape, dtype = on_rank_zero(describe)
    return broadcast(made[0] if made else torch.empty(shape, dtype=dtype))


@contextmanager
def in_step() -> Iterator[None]:
    """Marks an engine's collectives inside `on_every_rank`. An error here is not shared, since
    the others wait in one of those collectives and cannot be told."""
    try:
        yield
    except BaseException:
        world.is_in_step = False
        raise


def require_same_call(name: str) -> None:
    if len(set(names := all_gather(name))) > 1:
        other = next(rank for rank, called in enumerate(names) if called != names[0])
        raise UsageError(
            f"Process 0 called {names[0]}() and process {other} called {names[other]}(). Every "
            "process has to make the same calls to a Trainer; only the first writes."
        )


def is_shared(error: BaseException) -> bool:
    """Tells whether every process has this error now, so that they can still act together."""
    return world.is_alone or hasattr(error, _SHARED)


@contextmanager
def supervised() -> Iterator[None]:
    """Turns the watchdog on. An error ends all processes, and each raises the first one."""
    watchdog = world.watchdog
    if watchdog is None or watchdog.is_on:
        yield
        return
    try:
        with watchdog.on():
            yield
    except BaseException as error:
        if is_shared(error):
            raise
        own = error
        if _is_broken_connection(error):
            who = f"Process {lost[0]}" if (lost := watchdog.find_lost()) else "Another process"
            own = TrainingError(
                f"{who} ended without a message, as when it is killed for want of memory. "
                "The same command with --resume goes on from the last checkpoint."
            )
        first = watchdog.post_failure(Failure.of(world.rank, own))
        if first.rank != world.rank:
            raise as_echo(first.as_error()) from None
        if own is error:
            raise
        raise own from error


def _is_broken_connection(error: BaseException) -> bool:
    """Recognises the loss of a peer, for which Gloo has only a message."""
    text = str(error).lower()
    is_gloos = "gloo" in text and any(sign in text for sign in _BROKEN_CONNECTION)
    return isinstance(error, DistError) or (type(error) is RuntimeError and is_gloos)
