"""Parsing the values of a call's arguments, and typing them by the tool's schema."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from onetrunk.data.columns.messages import parse_json

JSON = json.JSONDecoder(strict=False)  # models write line breaks inside strings

_PART = (
    r"""(?P<quote>["'])(?P<quoted>(?:\\.|[^\\])*?)(?P=quote)"""
    r"|(?P<word>[\w.+-]+)|(?P<sign>[][{},:])"
)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_KINDS: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def read_literal(text: str, at: int = 0, quote: str = '"') -> tuple[Any, int]:
    """Parse a value as JSON or Python spells it, and return it with the place where it ends.

    A `quote` of several characters is a token between which nothing is escaped.
    """
    fenced = "{0}(?P<fenced>.*?){0}|".format(re.escape(quote)) if len(quote) > 1 else ""
    pattern = re.compile(rf"\s*(?:{fenced}{_PART})", re.DOTALL)
    parts, depth = [], 0
    while found := pattern.match(text, at):
        parts.append(_spell_as_json(found))
        depth += (found["sign"] in ("[", "{")) - (found["sign"] in ("]", "}"))
        at = found.end()
        if depth <= 0:
            return JSON.decode(" ".join(parts)), at
    raise ValueError("a value is malformed or incomplete")


def _spell_as_json(part: re.Match[str]) -> str:
    if part["word"]:
        return json.dumps(parse_json(_CONSTANTS.get(part["word"], part["word"])))
    if part["quote"]:
        return '"' + re.sub(r'(?s)\\.|"', _respell_escape, part["quoted"]) + '"'
    return part["sign"] or json.dumps(part["fenced"])


def _respell_escape(escape: re.Match[str]) -> str:
    text = escape[0]
    if text == r"\'":
        return "'"
    return text if len(text) == 2 and text[1] in r'"\/bfnrtu' else "\\" + text


def cast(value: Any, schema: Any, is_bare: bool) -> Any:
    """Turn text into the value that it spells, if the schema takes that kind of value.

    Text that `is_bare` stood without quotes, so it may be of any kind unless the schema says.
    """
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            parsed, end = read_literal(value)
            own, taken = _KINDS.get(type(parsed), set()), _list_kinds(schema)
            if not value[end:].strip() and (own & taken or (own and is_bare and not taken)):
                return parsed
    return value


def _list_kinds(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    declared = schema.get("type") or []
    kinds = {declared} if isinstance(declared, str) else set(declared)
    kinds = kinds.union(*map(_list_kinds, schema.get("anyOf") or schema.get("oneOf") or ()))
    return kinds | {"null"} if kinds and schema.get("nullable") else kinds
