"""Results and errors that every process gets, so that all go the same way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import DistError

from onetrunk.errors import TrainingError, UsageError, as_echo
from onetrunk.ranks.failure import Failure
from onetrunk.ranks.messages import from_first, gathered
from onetrunk.ranks.place import world

Result = TypeVar("Result")

_SHARED = "_onetrunk_is_shared"
_BROKEN_CONNECTION = ("closed by peer", "reset by peer", "broken pipe")


class BrokenOff(Exception):
    """Ends a process's work because that of another has failed. `each` raises the real error."""


def each(work: Callable[[], Result]) -> list[Result]:
    """Every process's result. If the work fails in one, it fails in all."""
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
    outcomes: list[tuple[Any, Failure | None]] = gathered((result, failure))
    for _, failure in outcomes:
        if failure is not None:
            shared = own if own and failure.rank == world.rank else as_echo(failure.as_error())
            setattr(shared, _SHARED, True)
            raise shared
    return [result for result, _ in outcomes]


def by_first(work: Callable[[], Result]) -> Result:
    """The first process does the work, for all."""
    return each(work if world.is_first else _nothing)[0]


def tensor_by_first(work: Callable[[], Tensor]) -> Tensor:
    """The same for a large tensor on the host, which is sent as it is."""
    made: list[Tensor] = []

    def describe() -> tuple[torch.Size, torch.dtype]:
        made.append(tensor := work())
        return tensor.shape, tensor.dtype

    shape, dtype = by_first(describe)
    return from_first(made[0] if made else torch.empty(shape, dtype=dtype))


def _nothing() -> Any:
    return None


@contextmanager
def in_step() -> Iterator[None]:
    """For an engine's collectives inside `each`. After an error there, the others wait in one of
    those and cannot be told."""
    try:
        yield
    except BaseException:
        world.is_in_step = False
        raise


def require_same_call(name: str) -> None:
    if len(set(names := gathered(name))) > 1:
        other = next(rank for rank, called in enumerate(names) if called != names[0])
        raise UsageError(
            f"Process 0 called {names[0]}() and process {other} called {names[other]}(). Every "
            "process has to make the same calls to a Trainer; only the first writes."
        )


def is_shared(error: BaseException) -> bool:
    """Whether every process has this error at this point, so that they can still act together."""
    return world.is_alone or hasattr(error, _SHARED)


@contextmanager
def supervised() -> Iterator[None]:
    """An error in here ends all processes, and each raises the one that came first."""
    watch = world.watch
    if watch is None or watch.is_on:
        yield
        return
    try:
        with watch.on():
            yield
    except BaseException as error:
        if is_shared(error):
            raise
        own = _loss_of(watch.lost()) if _is_broken_connection(error) else error
        first = watch.first_of(Failure.of(world.rank, own))
        if first.rank != world.rank:
            raise as_echo(first.as_error()) from None
        if own is error:
            raise
        raise own from error


def _is_broken_connection(error: BaseException) -> bool:
    """Gloo has only a message for it."""
    text = str(error).lower()
    is_gloos = "gloo" in text and any(sign in text for sign in _BROKEN_CONNECTION)
    return isinstance(error, DistError) or (type(error) is RuntimeError and is_gloos)


def _loss_of(lost: list[int]) -> TrainingError:
    who = f"Process {lost[0]}" if lost else "Another process"
    return TrainingError(
        f"{who} ended without a message, as when it is killed for want of memory. "
        "The same command with --resume goes on from the last checkpoint."
    )
