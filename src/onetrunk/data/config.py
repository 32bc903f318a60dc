"""The `data` section."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date as Day
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    field_validator,
    model_validator,
)

from onetrunk.core.config_base import PathText, Section
from onetrunk.core.template import Template
from onetrunk.core.user_code import Call, function_entry
from onetrunk.data.columns.names import Standard
from onetrunk.data.sources.names import has_data_suffix

# The hub's own export of a set whose main branch holds a script, which `datasets` no longer runs.
PARQUET_EXPORT = "refs/convert/parquet"
# In a saved config, the key of what stands for a Python object, such as a Dataset.
PLACEHOLDER = "python_object"

Side = Literal["start", "middle", "end"]
CHAT_KEYS = ("system", "chat_template", "chat_template_kwargs")

# What `apply_chat_template` would take for its own arguments.
_NOT_VARIABLES = (
    *("messages", "conversation", "chat_template", "add_generation_prompt", "tokenize"),
    *("continue_final_message", "return_assistant_tokens_mask", "return_dict", "return_tensors"),
    *("padding", "truncation", "max_length", "tokenizer_kwargs"),
)


# A path, a hub id with its owner, or a function in a file.
_SOURCE_NAME = re.compile(r"[.~]{0,2}/[\w.*]\S*|[A-Za-z][\w.-]*/[\w.*/-]*|\S+\.py:\w+")
_LONGEST_PATH = 4096


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("is no encoding that Python knows, such as cp1252 or shift_jis") from None
    return name


Encoding = Annotated[str, AfterValidator(_check_encoding)]
Weight = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class SetConfig(Section):
    name: PathText = Field(min_length=1)
    """A file, a glob, a folder or a hub id."""
    config: str | None = None
    """One of the configs that the set declares."""
    split: str | None = None
    """Such as `test`, `train[:1000]`, `train[10%:]` or `train+validation`, or a workbook's
    sheet."""
    revision: str | None = None
    """A hub branch, tag or commit."""
    encoding: Encoding | None = None
    """The encoding of this source's text files, in place of `data.encoding`."""
    weight: Weight | None = None
    """In a list of sources, this one's share of the rows that are drawn. By default 1, or with no
    weights at all, its size."""
    label: str | None = Field(default=None, min_length=1)
    """What rewards get as this source's `data_source`. By default, its name."""


class LoaderConfig(Call):
    split: str | None = None
    """Passed to a function that takes `split`. Otherwise it chooses from what is returned."""
    weight: Weight | None = None
    """In a list of sources, this one's share of the rows that are drawn."""
    label: str | None = Field(default=None, min_length=1)
    """What rewards get as this source's `data_source`. By default, the function's name."""


class Mixture(tuple[Any, ...]):
    """A list of sources, where a plain list is one of rows."""


def is_dataset(value: Any) -> bool:
    """Tell whether this is a Dataset or a DatasetDict, without importing `datasets`."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(value, datasets.Dataset | datasets.DatasetDict)


def lists_sources(items: Sequence[Any], base: Path = Path()) -> bool:
    """Tell a list of sources from one of rows: each item may be a source, and one has to be."""
    is_certain, all_exist = isinstance(items, Mixture), bool(items)
    for item in items:
        if isinstance(item, Mapping) and not is_dataset(item):
            if PLACEHOLDER in item:
                is_certain = True
                continue
            section = LoaderConfig if "function" in item else SetConfig
            if not {"name", "function"} & item.keys() or item.keys() - section.model_fields:
                return False
            is_certain = is_certain or bool(item.keys() - {"name", "label"})
            item = item.get("name", "")
        if isinstance(item, str):
            exists = os.path.exists(base / item)  # noqa: PTH110 (never raises)
            item = _close_up_folders(item, base) if " " in item else item
            is_word = len(item.split()) == 1
            if item and not (exists or is_word or has_data_suffix(item)):
                return False
            is_name = has_data_suffix(item) or _SOURCE_NAME.fullmatch(item)
            is_certain = is_certain or bool(is_name and (is_word or exists))
            all_exist = all_exist and exists and any(map(str.isalnum, item))
        elif isinstance(item, os.PathLike | Section) or is_dataset(item) or callable(item):
            is_certain = True
        else:
            return False
    return is_certain or all_exist


def _close_up_folders(name: str, base: Path) -> str:
    """Drop the spaces from the leading folders that exist, where they are no sign of prose."""
    ends = (slash.start() for slash in re.finditer("/", name[:_LONGEST_PATH]))
    end = max((at for at in ends if os.path.isdir(base / name[:at])), default=0)  # noqa: PTH112
    return name[:end].replace(" ", "") + name[end:]


def _parse_sources(value: Any) -> Any:
    if isinstance(value, list | tuple) and lists_sources(value):
        entries = map(_parse_source, value)
        return Mixture(SetConfig(name=one) if isinstance(one, str) else one for one in entries)
    source = _parse_source(value)
    if isinstance(source, SetConfig | LoaderConfig) and source.weight is not None:
        raise ValueError("has a weight, which only means something in a list of sources")
    return source


def _parse_source(value: Any) -> Any:
    if isinstance(value, SetConfig | LoaderConfig) or is_dataset(value):
        return value
    if callable(value) or (isinstance(value, str) and value.rpartition(":")[0].endswith(".py")):
        return LoaderConfig(function=value)
    if isinstance(value, str | os.PathLike) and value != "":
        return os.fspath(value)
    if isinstance(value, Mapping):
        if value and all(map(is_dataset, value.values())):  # a DatasetDict, copied as a dict
            return sys.modules["datasets"].DatasetDict(value)
        return (LoaderConfig if "function" in value else SetConfig).model_validate(dict(value))
    if hasattr(value, "columns") and hasattr(value, "shape"):  # it would yield its column names
        raise ValueError("is a data frame. Pass its rows, as in frame.to_dict('records')")
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(value)
    raise ValueError("should be a file, a folder, a hub id, or a list of prompts or rows")


Source = Annotated[
    str | SetConfig | LoaderConfig | Iterable[Any],
    PlainValidator(_parse_sources),
    PlainSerializer(lambda source: source),
]


class RowsConfig(Section):
    train: Source | None
    """A file, a glob, a folder, a hub id, a section with either `name` or `function`, a list of
    those, or a list of rows. With `environment.factory` it can be left out."""
    eval: Source | None = None
    """The rows to evaluate on, with the keys of `train`. By default, see `held_out`."""
    encoding: Encoding | None = None
    """The encoding of the one local file that is not UTF-8, such as `cp1250`. Among several files,
    set the source's own."""
    max_rows: PositiveInt | None = None
    """Keep at most this many rows of `train`, evenly spread. Rows are held out from among them."""
    prepare: Annotated[Call, BeforeValidator(function_entry)] | None = None
    """A function of your own that rewrites, splits or drops each row."""
    columns: dict[Standard, str | Annotated[list[str], Field(min_length=1)]] = {}
    """For each standard column, the data's own name or a list of candidates."""
    strip: list[str] = []
    """Markers to remove from both ends of text, such as `["TL;DR:"]`."""
    held_out: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = "auto"
    """The share of `train` to evaluate on when there is no `eval`. `auto` is its validation split,
    or else 5% and at most 256 rows."""

    @property
    def template_fields(self) -> list[str] | None:
        """The columns from which the template makes the prompt, or None without a template."""
        return None

    @property
    def is_version_1(self) -> bool:
        return False

    @field_validator("strip")
    @classmethod
    def _markers_are_visible(cls, markers: list[str]) -> list[str]:
        if not all(marker.strip() for marker in markers):
            raise ValueError("a marker needs more than whitespace")
        return markers

    @model_validator(mode="after")
    def _one_way_to_hold_out(self) -> Self:
        if self.eval is not None and self.held_out != "auto":
            raise ValueError("data.held_out splits rows off when there is no data.eval. Set one")
        return self


def check_template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    for name in variables:
        if name in _NOT_VARIABLES:
            raise ValueError(f"cannot set {name}, which is no variable of the template")
    return variables


def _parse_date(value: Any) -> str:
    try:
        return Day.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("should be a date such as 2025-01-31") from None


class TextFormat(Section):
    """How a row is written out for a model. A reward model keeps its own."""

    template: str | None = None
    """Such as `"{prompt} TL;DR: {completion}"`. Any column or dotted path can be a place, and rows
    then need no `prompt`. Write a brace as `{{` or `}}`."""
    max_prompt_tokens: PositiveInt | None = None
    """The longest prompt, with its template, chat markers and special tokens."""
    max_completion_tokens: PositiveInt | None = None
    """The longest of the data's own responses. Longer ones lose their end."""
    truncate: Side | Literal["auto"] = "auto"
    """The part that a long prompt field loses. `auto` is `end` with a template, else `middle`.
    A chat first loses its oldest turns."""
    chat: bool | Literal["auto"] = "auto"
    """Send a text prompt as a user's message. `auto` does so if the model has a chat template and
    `template` is not set."""
    system: str | None = Field(default=None, min_length=1)
    """The system message of each row that has none of its own."""
    chat_template: PathText | None = Field(default=None, min_length=1)
    """A Jinja file, a model whose chat template to use, or the bundled `chatml-tools`. By default,
    the tokenizer's."""
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(check_template_variables)] = {}
    """Variables for the chat template, such as `enable_thinking`. A row's column of this name
    overrides them."""
    date: Annotated[str, BeforeValidator(_parse_date)] | None = None
    """The day that a chat template takes for today. By default, that on which the run starts."""
    format_version: Annotated[int, Field(ge=1, le=2)] = 2
    """The rules by which rows become tokens. A resumed run keeps those that it began with."""

    @field_validator("template")
    @classmethod
    def _parses(cls, template: str | None) -> str | None:
        if template is not None:
            Template(template)
        return template

    @model_validator(mode="after")
    def _version_has_its_keys(self) -> Self:
        is_set = self.chat is True or any(getattr(self, key) for key in CHAT_KEYS)
        if self.format_version == 1 and is_set:
            raise ValueError(f"format_version 1 has none of chat, {', '.join(CHAT_KEYS)}")
        return self

    def sends_as_chat(self, has_chat_template: bool) -> bool:
        """Tell whether a text prompt becomes a user's message."""
        if self.chat != "auto":
            return self.chat
        return has_chat_template and self.template is None and self.format_version > 1

    @property
    def truncation_side(self) -> Side:
        if self.truncate != "auto":
            return self.truncate
        # Without a template, the instruction and the closing cue are at the ends of the prompt.
        return "middle" if self.template is None else "end"

    def format_keys(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in TextFormat.model_fields}


class DataConfig(TextFormat, RowsConfig):
    cache: bool = True
    """Keep token ids on disk, for later runs too. Otherwise they stay in memory."""

    @property
    def template_fields(self) -> list[str] | None:
        return None if self.template is None else Template(self.template).fields

    @property
    def is_version_1(self) -> bool:
        return self.format_version == 1
