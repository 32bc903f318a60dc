"""Calling rewards and metrics: the async ones together, and all of them so that a stop is heard."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from onetrunk.core.coroutines import call_interruptibly, run_coroutine
from onetrunk.engine import ranks


class Query(NamedTuple):
    ask: Callable[[], Any]  # may return an awaitable
    parse: Callable[[Any], Any]  # checks the answer


def run_queries(queries: Sequence[Query]) -> list[Any]:
    """Ask in the first process, and give every process the parsed answers.

    Async queries start once the others are done, since two threads would draw from the seeded
    global generators in no fixed order.
    """
    return ranks.on_rank_zero(partial(call_interruptibly, partial(_run, queries)))


def _run(queries: Sequence[Query]) -> list[Any]:
    parsed, awaitables = {}, {}
    with ExitStack() as on_failure:
        for at, query in enumerate(queries):
            if not inspect.isawaitable(answer := call_interruptibly(query.ask)):
                parsed[at] = query.parse(answer)
                continue
            awaitables[at] = answer
            if inspect.iscoroutine(answer):
                on_failure.callback(answer.close)  # or Python warns that it never ran
        on_failure.pop_all()
        running = {run_coroutine(awaitable): at for at, awaitable in awaitables.items()}
        for future in running:
            on_failure.callback(future.cancel)
        for future in as_completed(running):
            parsed[running[future]] = queries[running[future]].parse(future.result())
    return [parsed[at] for at in range(len(queries))]
