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
    """Such as `"{prompt} TL;DR: {completion}"`. Any column can be a place, and rows then need no
    `prompt`. Write a brace as `{{` or `}}`."""
    max_prompt_tokens: PositiveInt | None = None
    """The longest prompt, with its template, chat markers and special tokens."""
    max_completion_tokens: PositiveInt | None = None
    """The longest of the data's own responses. Longer ones lose their end."""
    truncate: Side | Literal["auto"] = "auto"
    """The part that a long prompt field loses. `auto` is `end` with a template, else `middle`."""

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
    """Keep token ids on disk, for later runs too. Otherwise they stay in memory."""

    @property
    def template_fields(self) -> list[str] | None:
        return None if self.template is None else Template(self.template).fields
