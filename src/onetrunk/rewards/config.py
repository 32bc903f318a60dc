"""The entries of the `rewards` section."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, PlainValidator, Tag, field_validator

from onetrunk.section import Section
from onetrunk.template import Template


def _function(value: Any) -> str | Callable[..., Any]:
    if callable(value) or (isinstance(value, str) and all(value.rpartition(":"))):
        return value
    raise ValueError("should be written as file.py:function or package.module:function")


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class _Reward(Section):
    name: str | None = None
    weight: float = 1.0


class FunctionRewardConfig(_Reward):
    function: Annotated[str | Callable[..., Any], PlainValidator(_function)]

    @property
    def default_name(self) -> str:
        if isinstance(self.function, str):
            return self.function.rpartition(":")[2]
        function = getattr(self.function, "func", self.function)  # looks through a partial
        return getattr(function, "__name__", type(function).__name__).strip("<>")


class ClassifierRewardConfig(_Reward):
    model: Annotated[str, BeforeValidator(_path_as_text)]
    label: str | int | None = None
    template: str | None = None

    @field_validator("template")
    @classmethod
    def _reads_the_completion(cls, template: str | None) -> str | None:
        if template is not None and set(Template(template).fields) - {"prompt"} != {"completion"}:
            raise ValueError("should hold {completion}, and no other place but {prompt}")
        return template

    @property
    def default_name(self) -> str:
        return Path(self.model).name


def _kind(entry: Any) -> str | None:
    keys = entry if isinstance(entry, Mapping) else getattr(type(entry), "model_fields", ())
    kinds = [kind for kind in ("function", "model") if kind in keys]
    return f"<{kinds[0]}>" if len(kinds) == 1 else None


RewardConfig = Annotated[
    Annotated[FunctionRewardConfig, Tag("<function>")]
    | Annotated[ClassifierRewardConfig, Tag("<model>")],
    Discriminator(
        _kind,
        custom_error_type="reward_kind",
        custom_error_message="should have exactly one of the keys 'function' and 'model'",
    ),
    BeforeValidator(lambda entry: {"function": entry} if callable(entry) else entry),
]
