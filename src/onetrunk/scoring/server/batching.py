"""One thread that has the model, and scores together the requests that came while it was busy."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import islice
from queue import Full, SimpleQueue
from threading import Thread
from typing import NamedTuple, Self

from onetrunk.scoring.server.requests import Sample

Score = Callable[[Sequence[Sample]], list[float]]

MOST_SAMPLES = 1024  # a batch takes no more requests beyond this, since its first waits for all
_MOST_WAITING = 256  # requests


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
        """Raises `queue.Full` when too many wait. One that is cancelled in time is not scored."""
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
