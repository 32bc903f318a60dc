"""The entries of the `callbacks` section."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import PlainValidator, model_validator

from onetrunk.callbacks.base import Callback
from onetrunk.calls import built
from onetrunk.errors import UsageError, suggest
from onetrunk.importing import imported, is_reference
from onetrunk.section import Section

_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


def _is_subclass(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, Callback)


def _callback(value: Any) -> Any:
    if is_reference(value) or _is_subclass(value) or isinstance(value, Callback):
        return value
    raise ValueError("should be a onetrunk.Callback, written as file.py:Class or module:Class")


class CallbackConfig(Section):
    callback: Annotated[str | Callback | type[Callback], PlainValidator(_callback)]
    """A subclass of `onetrunk.Callback`, as `file.py:Class` or `module:Class`. In Python, also the
    class or an instance. On its own, it stands for an entry."""
    args: dict[str, Any] = {}
    """Keywords with which the class is built."""

    @model_validator(mode="before")
    @classmethod
    def _on_its_own(cls, entry: Any) -> Any:
        return entry if isinstance(entry, Mapping | cls) else {"callback": entry}

    @model_validator(mode="after")
    def _args_have_a_use(self) -> Self:
        if self.args and isinstance(self.callback, Callback):
            raise ValueError("args are for building a class, and this callback is already built")
        return self

    def made(self, key: str) -> Callback:
        found: Any = self.callback
        if isinstance(found, str) and not _is_subclass(found := imported(f"{key}.callback", found)):
            raise UsageError(f"{key}.callback: it should be a subclass of onetrunk.Callback.")
        callback: Callback = found if isinstance(found, Callback) else built(key, found, self.args)
        for name in dir(type(callback)):
            if name.startswith("on_") and name not in _EVENTS:
                raise UsageError(f"{key}: {name} would never be called. {suggest(name, _EVENTS)}")
        return callback
