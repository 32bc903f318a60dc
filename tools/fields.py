"""What a field of the config takes, defaults to and means, in the manual's words."""

import ast
import inspect
import json
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from onetrunk.core.config_base import Section

_NOUNS = {bool: "true or false", int: "integer", float: "number", str: "text", Path: "text"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def is_section(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, Section)


def sections_in(annotation: Any) -> list[type[Section]]:
    if is_section(annotation):
        return [annotation]
    return [section for part in get_args(annotation) for section in sections_in(part)]


def meaning(section: type[Section], key: str) -> str:
    """A field that only changes a default keeps the docstring of the one that it overrides."""
    for parent in filter(is_section, section.__mro__):
        if key in _docstrings(parent):
            return _docstrings(parent)[key]
    raise LookupError(f"{section.__name__}.{key} needs a docstring")


def default(field: FieldInfo) -> str:
    """Empty for what is off, or follows from other keys as its meaning says."""
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, [], {}) or is_section(type(field.default)):
        return ""
    if isinstance(field.default, str):
        return f"`{field.default}`"
    return f"{field.default:g}" if type(field.default) is float else json.dumps(field.default)


def takes(field: FieldInfo) -> str:
    return ", ".join(dict.fromkeys(_kinds(field.annotation, field.metadata)))


def _kinds(annotation: Any, limits: list[Any]) -> list[str]:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        added = [limit for part in parts[1:] for limit in getattr(part, "metadata", [part])]
        return _kinds(parts[0], limits + added)
    if origin in (Union, UnionType):
        return [kind for part in parts for kind in _kinds(part, limits)]
    if origin is Literal:
        return [f"`{part}`" for part in parts]
    if origin in (list, tuple):
        items = " / ".join(dict.fromkeys(_kinds(parts[0], [])))
        return [f"list of {items}" if origin is list else f"{len(parts)} x {items}"]
    if origin is dict:
        return ["mapping"]
    if is_section(annotation):
        return ["section"]
    if annotation not in _NOUNS:  # null, and what only Python can give
        return []
    bounds = [
        f"{sign} {getattr(limit, name)}"
        for limit in limits
        for name, sign in _BOUNDS.items()
        if hasattr(limit, name)
    ]
    return [f"{_NOUNS[annotation]} {' and '.join(bounds)}".strip()]


@cache
def _docstrings(section: type[Section]) -> dict[str, str]:
    """Pydantic could read them itself, but would do so at every start of a command."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    found = {}
    for statements in pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                found[key] = " ".join(text.split())
    return found
