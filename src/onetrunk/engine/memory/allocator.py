"""Making glibc's malloc reuse freed tensors, as CUDA's allocator does, up to a ceiling.

By default each large tensor is mapped afresh, and its page faults cost a fifth of a step or more.
Told to keep freed memory, the heap fragments to as much as twice the activations.
"""

import ctypes
import logging
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

logger = logging.getLogger(__name__)

_OVERSHOOT = 48 * 2**20  # what a process can touch between two looks at it
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_SECONDS_BETWEEN_LOOKS = 0.005
_LEAST_SLACK = 1.05

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    _set_thresholds(2**31 - 1, 2**31 - 1)


def return_freed_memory() -> None:
    """Go back to the thresholds that glibc itself reaches once large blocks have been freed."""
    _set_thresholds(trimming=64 * 2**20, mapping=32 * 2**20)
    trim()


def _set_thresholds(trimming: int, mapping: int) -> None:
    is_tuned = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    is_tuned |= "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    if _glibc is not None and not is_tuned:
        _glibc.mallopt(_M_TRIM_THRESHOLD, trimming)
        _glibc.mallopt(_M_MMAP_THRESHOLD, mapping)


def trim() -> None:
    """Give the heap's free pages back to the system."""
    if _glibc is not None:
        _glibc.malloc_trim(0)


class Ceiling:
    """Trims the heap whenever the process comes near `size`."""

    def __init__(self, size: int, limit: int) -> None:
        self._size = size - _OVERSHOOT
        self._limit = limit - _OVERSHOOT
        self._process = psutil.Process()

    @contextmanager
    def held(self) -> Iterator[None]:
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[done], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            if self._process.memory_info().rss > self._size:
                trim()
                self._make_room_above(self._process.memory_info().rss)

    def _make_room_above(self, in_use: int) -> None:
        """Raise the ceiling, or a job that outgrows its forecast would be trimmed at every look."""
        if in_use > self._limit + _OVERSHOOT:
            logger.warning(
                f"The process holds {in_use / 2**30:.2f} GiB, which is above memory.limit. "
                "The plan does not know what a reward function or your own code allocates."
            )
            self._limit = sys.maxsize
        self._size = max(self._size, min(round(in_use * _LEAST_SLACK), self._limit))
