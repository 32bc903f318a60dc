"""Calling the user's tools and environments, which may be sync or async, and may fail or hang."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple

from onetrunk.core.coroutines import run_coroutine


class Outcome(NamedTuple):
    """Errors travel as values, since asyncio gives some of them a meaning of its own."""

    value: Any = None
    error: BaseException | None = None


class Worker:
    """A thread for one environment, whose connections may work only where they were opened.

    It is a daemon, since a call that hangs cannot be ended, and must not keep the process alive.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None] = SimpleQueue()
        threading.Thread(target=_serve, args=[self._calls], daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def start(self, call: Callable[[], Any]) -> Future[Outcome]:
        self._calls.put((call, future := Future[Outcome]()))
        return future


async def finish(started: Future[Outcome], timeout: float) -> Outcome | None:
    """Wait for a call, and for what it returned if that is async. None means that it hangs."""
    try:
        async with asyncio.timeout(timeout):
            outcome = await asyncio.wrap_future(started)
            if inspect.isawaitable(outcome.value):
                # On the users' loop, so that code which blocks it cannot hold up the time-out.
                return await asyncio.wrap_future(run_coroutine(_catch(outcome.value)))
            return outcome
    except TimeoutError:
        return None


async def _catch(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return Outcome(await awaitable)
    except BaseException as error:
        return Outcome(error=error)


def _serve(calls: SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None]) -> None:
    while _serve_one(calls.get()):
        pass


def _serve_one(order: tuple[Callable[[], Any], Future[Outcome]] | None) -> bool:
    """Make one call. Nothing of it outlives this frame, so an idle worker can be collected."""
    if order is not None and order[1].set_running_or_notify_cancel():
        try:
            order[1].set_result(Outcome(order[0]()))
        except BaseException as error:
            order[1].set_result(Outcome(error=error))
    return order is not None
