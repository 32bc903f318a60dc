"""The `data` section."""

from typing import Literal

from pydantic import PositiveInt, field_validator

from onetrunk.rows.config import RowsConfig
from onetrunk.section import Section
from onetrunk.template import Template

Side = Literal["start", "middle", "end"]


class TextFormat(Section):
    """How a row is written out for a model. A reward model keeps its own."""

    template: str | None = None
    max_prompt_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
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

    def format_keys(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in TextFormat.model_fields}


class DataConfig(TextFormat, RowsConfig):
    cache: bool = True

    @property
    def template_fields(self) -> list[str] | None:
        return None if self.template is None else Template(self.template).fields
