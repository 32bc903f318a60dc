"""One event loop for the user's async code, on a thread of its own.

It lasts as long as the process, so that a client or a semaphore stays usable from step to step.
The caller may itself be inside another loop, as in a notebook.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")

# By process id. A forked child has no thread for its parent's loop, and must not close it either.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def run_coroutine(awaitable: Awaitable[Result]) -> Future[Result]:
    """Start the awaitable on the shared loop. Cancelling the future cancels its task."""
    coroutine = awaitable if asyncio.iscoroutine(awaitable) else _wait_for(awaitable)
    return asyncio.run_coroutine_threadsafe(coroutine, _get_loop())


async def _wait_for(awaitable: Awaitable[Result]) -> Result:
    return await awaitable


def _get_loop() -> asyncio.AbstractEventLoop:
    if (process := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(process, loop) is loop:
            threading.Thread(target=_serve, args=(loop,), name="coroutines", daemon=True).start()
        else:  # another thread came first
            loop.close()
    return _loops[process]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio hands these two to the task's future, and then also raises them out of the loop.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
