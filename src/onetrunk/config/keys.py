"""Looking a dotted key up in the schema."""

from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from onetrunk.config.schema import Config


def types_at(path: Sequence[str | int]) -> list[Any]:
    """The types that the value at a path may have; none if the schema has no such key."""
    types: list[Any] = [Config]
    for part in path:
        children = [child for kind in types for child in _children(kind, part)]
        types = [kind for child in children for kind in _alternatives(child)]
    return types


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
