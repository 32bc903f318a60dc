"""Changes to a model that last for a whole run, and are undone when it ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

_ABSENT = object()


class _Change(NamedTuple):
    owner: Any
    name: str
    old: Any
    new: Any


class Patches:
    """All that `patch` has changed while a run's models were loaded."""

    def __init__(self) -> None:
        self.changes: list[_Change] = []
        self._is_applied = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def undo(self) -> None:
        if self._is_applied:
            for owner, name, old, _ in reversed(self.changes):
                _set(owner, name, old)
        self._is_applied = False

    def redo(self) -> None:
        if not self._is_applied:
            for owner, name, _, new in self.changes:
                _set(owner, name, new)
        self._is_applied = True


_recording: ContextVar[Patches | None] = ContextVar("patches", default=None)


def patch(owner: Any, name: str, value: Any) -> None:
    """Set an attribute until the run that is being loaded ends."""
    if (patches := _recording.get()) is not None:
        is_inherited = (
            name not in vars(owner) and name != "__class__" and hasattr(type(owner), name)
        )
        old = _ABSENT if is_inherited else getattr(owner, name, _ABSENT)
        patches.changes.append(_Change(owner, name, old, value))
    setattr(owner, name, value)


def _set(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        setattr(owner, name, value)
