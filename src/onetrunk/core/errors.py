"""The errors that a user can put right, and helpers for reporting them."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_ECHO = "_onetrunk_is_echo"
# Control codes, marks that reorder a line, and halves of surrogate pairs.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UsageError(ValueError):
    """A fault in the config, the data or a reward. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """A run cannot go on, as when the disk is full. What it has saved is whole."""


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise an out-of-memory error. On a CPU and in cuBLAS, only its message tells."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)


def try_or_none(work: Callable[[], Result], what: str) -> Result | None:
    """Return `work()`, or None if it raises anything but an out-of-memory error."""
    try:
        return work()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        logger.debug(f"{what} failed", exc_info=True)
        return None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest choice, or lists them all."""
    choices = list(choices)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def harmless(text: str) -> str:
    """Blank out the characters that a terminal would obey rather than show."""
    return _NOT_TEXT.sub(" ", text)


def as_echo(error: BaseException) -> BaseException:
    """Marks another process's error, which that process reports."""
    setattr(error, _ECHO, True)
    return error


def is_echo(error: BaseException) -> bool:
    return hasattr(error, _ECHO)


@contextmanager
def refusing_early_success() -> Iterator[None]:
    """Turn a `sys.exit()` in the user's code into an error, since its status would be 0."""
    try:
        yield
    except SystemExit as stop:
        if stop.code is None or (isinstance(stop.code, int) and stop.code % 256 == 0):
            raise TrainingError(
                "A reward, callback or other code of yours called sys.exit() before the work was "
                "done. To end a run early, call run.stop() in a callback."
            ) from stop
        raise
