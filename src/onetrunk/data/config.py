"""The `data` section."""

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import PlainValidator, PositiveInt, field_validator

from onetrunk.section import Section
from onetrunk.template import Template


def _source(value: Any) -> str | list[Any]:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        return list(value)
    raise ValueError("should be the path of a JSON Lines file, or a list of prompts or rows")


Source = Annotated[str | list[Any], PlainValidator(_source)]
Side = Literal["start", "middle", "end"]


class DataConfig(Section):
    train: Source
    eval: Source | None = None
    columns: dict[Literal["prompt"], str] = {}
    template: str | None = None
    max_prompt_tokens: PositiveInt | None = None
    truncate: Side | Literal["auto"] = "auto"

    @field_validator("template")
    @classmethod
    def _parses(cls, template: str | None) -> str | None:
        if template is not None:
            Template(template)
        return template

    @property
    def truncation_side(self) -> Side:
        if self.truncate != "auto":
            return self.truncate
        # Without a template, the instruction and the closing cue are at the ends of the prompt.
        return "middle" if self.template is None else "end"
