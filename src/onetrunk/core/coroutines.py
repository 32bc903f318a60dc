"""Event loops on threads of their own, and waiting for them so that a stop is heard.

A loop lasts as long as the process, so that a client or a semaphore stays usable from step to step.
The caller may itself be inside another loop, as in a notebook.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from typing import Literal, TypeVar

Result = TypeVar("Result")

# The users' code has a loop apart from ours, since it may block that.
Loop = Literal["users", "sampling"]

# Raises if the run has been asked to stop.
obey_stop: ContextVar[Callable[[], None]] = ContextVar("obey_stop", default=lambda: None)

# By process id. A forked child has no thread for its parent's loop, and must not close it either.
_loops: dict[tuple[int, Loop], asyncio.AbstractEventLoop] = {}


def call_interruptibly(work: Callable[[], Result]) -> Result:
    """Call a reward, or wait for other work, which a signal may abandon at any point."""
    result = work()
    obey_stop.get()()  # if it caught the interruption, its result is not to be trusted
    return result


def run_coroutine(awaitable: Awaitable[Result], loop: Loop = "users") -> Future[Result]:
    """Start the awaitable on a shared loop. Cancelling the future cancels its task."""
    coroutine = awaitable if asyncio.iscoroutine(awaitable) else _wait_for(awaitable)
    return asyncio.run_coroutine_threadsafe(coroutine, _get_loop(loop))


async def gather(awaitables: Iterable[Awaitable[Result]]) -> list[Result]:
    """Run them all at once. The first failure cancels the others."""
    tasks = list(map(asyncio.ensure_future, awaitables))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _wait_for(awaitable: Awaitable[Result]) -> Result:
    return await awaitable


def _get_loop(name: Loop) -> asyncio.AbstractEventLoop:
    if (key := (os.getpid(), name)) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(key, loop) is loop:
            threading.Thread(target=_serve, args=(loop,), name=name, daemon=True).start()
        else:  # another thread came first
            loop.close()
    return _loops[key]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio hands these two to the task's future, and then also raises them out of the loop.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
