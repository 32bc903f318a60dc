"""A method of the user's own, named by the import path of its config class."""

import inspect
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from onetrunk.errors import UsageError, suggest
from onetrunk.importing import imported
from onetrunk.methods.base import MethodConfig
from onetrunk.methods.dpo import DPOConfig
from onetrunk.methods.ilql import ILQLConfig
from onetrunk.methods.online import OnlineConfig
from onetrunk.methods.reward import RewardModellingConfig
from onetrunk.methods.sft import SFTConfig

_KEY = "method.name"
# Each decides what the rows hold, and which networks there are.
_BASES = (OnlineConfig, SFTConfig, DPOConfig, ILQLConfig, RewardModellingConfig)


def own_method(section: Any) -> MethodConfig:
    if isinstance(section, MethodConfig):
        return section
    kind = _named_by_path(_class_at(section["name"]))
    for key in section:
        if key not in kind.model_fields:
            raise UsageError(f"method.{key}: unknown key. {suggest(str(key), kind.model_fields)}")
    return kind.model_validate(dict(section))


def _class_at(reference: str) -> type[MethodConfig]:
    file = Path(reference.rpartition(":")[0])
    kind = _imported_once(reference, file.read_bytes()) if file.is_file() else None
    kind = kind or imported(_KEY, reference)
    name = reference.rpartition(":")[2]
    if not (inspect.isclass(kind) and issubclass(kind, _BASES)):
        raise UsageError(
            f"{_KEY}: {name} should be the method's config, a subclass of one of "
            f"{', '.join(base.__name__ for base in _BASES)} from onetrunk.extend."
        )
    if inspect.isabstract(kind):
        raise UsageError(f"{_KEY}: {name} needs build(), which returns the method.")
    return kind


@cache
def _imported_once(reference: str, _content: bytes) -> Any:
    """A config is checked several times on its way, and the file may be slow to run."""
    return imported(_KEY, reference)


@cache
def _named_by_path(kind: type[MethodConfig]) -> type[MethodConfig]:
    """Whatever name it inherits. Another process finds the class anew, unless it is a script's."""

    def reduce(self: MethodConfig) -> tuple[Any, ...]:
        return _unpickled, (kind if kind.__module__ == "__main__" else None, dict(self))

    members = {"__annotations__": {"name": str}, "__module__": __name__, "__reduce__": reduce}
    return type(kind.__name__, (kind,), members)


def _unpickled(kind: type[MethodConfig] | None, values: Mapping[str, Any]) -> MethodConfig:
    return _named_by_path(kind or _class_at(values["name"])).model_validate(values)
