"""JSON Lines and JSON."""

import json
from collections.abc import Iterable
from typing import Any

from onetrunk.errors import UsageError
from onetrunk.rows.record import STANDARD_COLUMNS, Row
from onetrunk.rows.stores import Listed


class _RepeatedKeyError(ValueError):
    pass


def read_json_lines(origin: str, lines: Iterable[str]) -> Listed:
    items = {
        number: _parse_line(f"{origin}, line {number}", line)
        for number, line in enumerate(lines, 1)
        if line.strip()
    }
    return Listed(origin, list(items.values()), list(items))


def read_json(origin: str, lines: Iterable[str]) -> Listed:
    lines = list(lines)
    text = "".join(lines)
    if not text.strip():
        return Listed(origin, [])
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and "\n" not in text[: error.pos].strip():
            return read_json_lines(origin, lines)  # as Dataset.to_json writes under this suffix
        raise UsageError(
            f"{origin}, line {error.lineno}: not JSON ({error.msg}, column {error.colno}). "
            'The file should be one list of rows, such as [{"prompt": "..."}].'
        ) from error
    except _RepeatedKeyError as error:
        raise UsageError(f"{_place_of_repeat(origin, text)}: {error}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{origin}: {error}.") from error
    return Listed(origin, _items_of(document))


def _items_of(document: Any) -> list[Any]:
    if isinstance(document, dict) and len(document) == 1:
        ((name, value),) = document.items()
        if isinstance(value, list) and name not in (*STANDARD_COLUMNS, "conversations"):
            return value  # a wrapper, such as {"data": [...]}
    return document if isinstance(document, list) else [document]


def _parse_line(place: str, line: str) -> Any:
    try:
        return json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{place}: not JSON ({error.msg}, column {error.colno}). "
            'Each line should be one object, such as {"prompt": "..."}.'
        ) from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place}: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row: Row = {}
    for name, value in pairs:
        if name in row:
            raise _RepeatedKeyError(f"the key {name!r} appears twice")
        row[name] = value
    return row


def _place_of_repeat(origin: str, text: str) -> str:
    """The parser does not tell a hook where it is, so the rows are parsed again one at a time."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    rest, number = text.lstrip(), 0
    if not rest.startswith("["):
        return origin
    at = 1
    while True:
        number += 1
        while rest[at] in ", \t\r\n":
            at += 1
        try:
            _, at = decoder.raw_decode(rest, at)
        except _RepeatedKeyError:
            return f"{origin}, row {number}"
