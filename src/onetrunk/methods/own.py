"""A method of the user's own, named by the import path of its config class."""

import inspect
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.user_code import import_object, is_reference
from onetrunk.methods.base import MethodConfig
from onetrunk.methods.dpo import DPOConfig
from onetrunk.methods.ilql import ILQLConfig
from onetrunk.methods.kto import KTOConfig
from onetrunk.methods.online import OnlineConfig
from onetrunk.methods.reward import RewardModellingConfig
from onetrunk.methods.sft import SFTConfig

_KEY = "method.name"
# Each decides what the rows hold, and which networks there are.
_BASES = (OnlineConfig, SFTConfig, DPOConfig, KTOConfig, ILQLConfig, RewardModellingConfig)


def by_reference(section: Any) -> Any:
    """Replace a user's config class, or an instance of one, with its import path."""
    if isinstance(section, MethodConfig):
        is_named = type(section).__module__.startswith("onetrunk.") or is_reference(section.name)
        return section if is_named else dict(section) | {"name": _import_path(type(section))}
    if isinstance(section, Mapping) and inspect.isclass(kind := section.get("name")):
        return {**section, "name": _import_path(kind)}
    return section


def _import_path(kind: type) -> str:
    if getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind:
        raise UsageError(f"{_KEY}: define {kind.__name__} at the top level of a module or script.")
    return f"{kind.__module__}:{kind.__name__}"


def own_method(section: Any) -> MethodConfig:
    if isinstance(section, MethodConfig):
        return section
    kind = _allow_path_as_name(_import_config_class(section["name"]))
    for key in section:
        if key not in kind.model_fields:
            raise UsageError(f"method.{key}: unknown key. {suggest(str(key), kind.model_fields)}")
    return kind.model_validate(dict(section))


def _import_config_class(reference: str) -> type[MethodConfig]:
    kind = import_object(_KEY, reference)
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
def _allow_path_as_name(kind: type[MethodConfig]) -> type[MethodConfig]:
    """Subclass a config to take any `name`, and to be unpickled by that import path."""

    def reduce(self: MethodConfig) -> tuple[Any, ...]:
        return _unpickle, (kind if kind.__module__ == "__main__" else None, dict(self))

    members = {"__annotations__": {"name": str}, "__module__": __name__, "__reduce__": reduce}
    return type(kind.__name__, (kind,), members)


def _unpickle(kind: type[MethodConfig] | None, values: Mapping[str, Any]) -> MethodConfig:
    return _allow_path_as_name(kind or _import_config_class(values["name"])).model_validate(values)
