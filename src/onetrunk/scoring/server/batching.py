"""Checking a request's samples, and scoring together those that came while the model was busy."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import islice
from queue import Full, SimpleQueue
from threading import Thread
from typing import Any, NamedTuple, Self

from onetrunk.core.errors import UsageError, suggest
from onetrunk.data.columns.chats import as_chat
from onetrunk.data.columns.names import Row
from onetrunk.data.columns.table import references_of
from onetrunk.data.sources.limits import ROW
from onetrunk.data.tokens.conversation import CHAT_COLUMNS

_KEYS = ("prompt", "completion", "columns")

MOST_SAMPLES = 1024  # a batch takes no more requests beyond this, since its first waits for all
_MOST_WAITING = 256  # requests


class Sample(NamedTuple):
    row: Row
    completion: str


def parse_samples(request: Any, columns: Sequence[str]) -> list[Sample]:
    """Check a request's JSON and return its samples. `columns` are those that the model reads."""
    items = request.get("samples") if isinstance(request, dict) else None
    if not isinstance(items, list):
        raise UsageError("The body should be an object with a list of 'samples'.")
    if unknown := request.keys() - {"samples"}:
        raise UsageError(f"Unknown key {min(unknown)!r:.60}. The body has only 'samples'.")
    samples = []
    for index, item in enumerate(items):
        try:
            samples.append(_parse_sample(item, columns))
        except UsageError as error:
            raise UsageError(f"samples.{index}: {error}") from None
    return samples


def _parse_sample(item: Any, columns: Sequence[str]) -> Sample:
    ROW.check(item)
    if not isinstance(item, dict):
        raise UsageError("should be an object with a 'prompt' and a 'completion'.")
    if unknown := item.keys() - _KEYS:
        raise UsageError(f"unknown key {min(unknown)!r:.60}. {suggest(min(unknown)[:60], _KEYS)}")
    prompt, completion, given = item.get("prompt"), item.get("completion"), item.get("columns", {})
    if not isinstance(prompt, str):
        prompt = as_chat("'prompt'", prompt, or_text=True)
    if not isinstance(completion, str):
        raise UsageError(f"'completion' should be text; found {completion!r:.60}.")
    if not isinstance(given, dict):
        raise UsageError(f"'columns' should be an object; found {given!r:.60}.")
    for name in columns:
        if given.get(name) is None:
            raise UsageError(f"the model reads the column {name!r}. Give it a value in 'columns'.")
    names = [*columns, *(name for name in CHAT_COLUMNS if name in given)]
    row = {name: given[name] for name in names} | {"prompt": prompt}
    if "references" in columns and not any(text.strip() for text in references_of(row)):
        raise UsageError("'references' should hold a text.")
    return Sample(row, completion)


Score = Callable[[Sequence[Sample]], list[float]]


class _Request(NamedTuple):
    samples: Sequence[Sample]
    scores: Future[list[float]]


class Batcher:
    def __init__(self, score: Score) -> None:
        self._score = score
        self._waiting: SimpleQueue[_Request | None] = SimpleQueue()  # None ends the worker
        self._worker = Thread(target=self._work, name="scoring", daemon=True)

    def __enter__(self) -> Self:
        self._worker.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._waiting.put(None)
        self._worker.join()

    def submit(self, samples: Sequence[Sample]) -> Future[list[float]]:
        """Queue the samples, or raise `queue.Full`. A request cancelled in time is not scored."""
        if self._waiting.qsize() >= _MOST_WAITING:
            raise Full
        request = _Request(samples, Future())
        self._waiting.put(request)
        return request.scores

    def _work(self) -> None:
        batch: list[_Request] = []
        while (request := self._waiting.get()) is not None:
            if request.scores.set_running_or_notify_cancel():
                batch.append(request)
            size = sum(len(member.samples) for member in batch)
            if batch and (self._waiting.empty() or size >= MOST_SAMPLES):
                self._answer(batch)
                batch = []

    def _answer(self, batch: list[_Request]) -> None:
        try:
            scores = iter(self._score([sample for request in batch for sample in request.samples]))
        except Exception as error:  # it belongs to a request, and the worker has to live on
            if len(batch) == 1:
                batch[0].scores.set_exception(error)
                return
        else:
            for request in batch:
                request.scores.set_result(list(islice(scores, len(request.samples))))
            return
        # Only here has the traceback let go of the failed pass's tensors.
        for request in batch:
            self._answer([request])
