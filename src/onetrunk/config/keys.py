"""Looking a dotted key up in the schema."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from onetrunk.config.schema import Config
from onetrunk.data.columns.names import STANDARD_COLUMNS, fold_name

_TEXT_COLUMNS = (*STANDARD_COLUMNS, "content", "instruction", "input", "output")


class _RowText:
    """A row that is written in the config, or a part of one that is read as text."""


class RowValue:
    """Any other part of such a row. It has the types that JSON has."""


def types_at(path: Sequence[str | int]) -> list[Any]:
    """Return the types that the value at a path may have, or none if there is no such key."""
    types: list[Any] = [Config]
    for part in path:
        types = types_under(types, part)
    return types


def types_under(types: list[Any], part: str | int) -> list[Any]:
    children = [child for kind in types for child in _children(kind, part)]
    return [kind for child in children for kind in _alternatives(child)]


def takes_text(types: list[Any]) -> bool:
    return any(kind in types for kind in (str, Path, _RowText))


def takes_list(types: list[Any]) -> bool:
    return any(get_origin(kind) is list for kind in types)


def keys_under(path: Sequence[str | int]) -> list[str]:
    sections = [kind for kind in types_at(path) if _is_section(kind)]
    return list(dict.fromkeys(key for section in sections for key in section.model_fields))


def all_keys(path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for key in keys_under(path):
        yield (*path, key)
        yield from all_keys((*path, key))


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _children(kind: Any, part: str | int) -> list[Any]:
    if _is_section(kind):
        return [kind.model_fields[part].annotation] if part in kind.model_fields else []
    if get_origin(kind) is Iterable and str(part).isdecimal():
        return [_RowText]
    if kind in (_RowText, RowValue):
        is_text = str(part).isdecimal() or fold_name(str(part)) in _TEXT_COLUMNS
        return [kind if is_text else RowValue]
    if get_origin(kind) in (list, tuple) and str(part).isdecimal():
        return [get_args(kind)[0]]
    return [get_args(kind)[1]] if get_origin(kind) is dict else []


def _alternatives(annotation: Any) -> list[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin in (Union, UnionType):
        return [kind for argument in arguments for kind in _alternatives(argument)]
    return [str] if origin is Literal and "auto" not in arguments else [annotation]
