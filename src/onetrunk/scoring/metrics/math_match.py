"""Comparing mathematical answers with math-verify, which runs in a process of its own.

That gives it a time limit from any thread, also for an answer such as 9^9^9^9, and lets it be kept
from evaluating text without changing sympy for the user's code.
"""

import json
import logging
import os
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from onetrunk.core.errors import UsageError
from onetrunk.scoring.metrics.measurement import Measurement, Texts

logger = logging.getLogger(__name__)

_PROGRAM = Path(__file__).with_name("math_worker.py")
_CPU_SECONDS = 5.0  # for one completion


class MathMatch:
    """Gives 1 to an answer that equals a reference, and None if no reference holds an answer."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._worker: _Worker | None = None
        self._warned: set[str] = set()

    def __call__(self, texts: Texts) -> Measurement:
        rows = list(zip(texts.completions, map(tuple, texts.references), strict=True))
        scores = {row: self._compare(*row) for row in dict.fromkeys(rows)}
        return Measurement.mean([scores[row] for row in rows])

    def _compare(self, completion: str, references: Sequence[str]) -> bool | None:
        # It is only put back once it has answered, so that an interruption leaves no stale reply.
        worker, self._worker = self._worker or _Worker(self._key), None
        if not (reply := worker.ask([completion, references])):
            self._warn("slow", f"math gave up on the completion {completion!r:.80}, which gets 0.")
            return False
        self._worker = worker
        if (is_equal := json.loads(reply)) is None:
            self._warn(
                "unread",
                f"math finds no answer in the reference {references[0]!r:.80}, so it does not "
                "score such rows.",
            )
        return is_equal

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning(f"{self._key}: {message}")


class _Worker:
    """The process, which ends with this object."""

    def __init__(self, key: str) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM, str(_CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the run to handle
        )
        weakref.finalize(self, _end, process, os.getpid())
        assert process.stdout is not None
        if not process.stdout.readline():
            raise UsageError(f"{key}: math-verify did not start. Its own error is above.")

    def ask(self, question: object) -> bytes:
        """Return the reply, which is empty if the process has died."""
        assert self._process.stdin is not None and self._process.stdout is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{json.dumps(question)}\n".encode())
            self._process.stdin.flush()
        return self._process.stdout.readline()


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        with suppress(BrokenPipeError), process:
            process.kill()
