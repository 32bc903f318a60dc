"""Reading rows, and checking that each has a prompt."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from onetrunk.errors import UsageError, suggest
from onetrunk.types import Messages, Row


class PlacedRow(NamedTuple):
    place: str  # where a message should send the user
    row: Row


def read_rows(key: str, source: str | list[Any], prompt_column: str = "prompt") -> list[PlacedRow]:
    """The rows of a JSON Lines file or a list, each with its prompt under `prompt`."""
    if isinstance(source, str):
        items = _json_lines(key, Path(source))
    else:
        items = ((f"{key}, row {number}", item) for number, item in enumerate(source, 1))
    rows = [PlacedRow(place, _as_row(place, item, prompt_column)) for place, item in items]
    if not rows:
        raise UsageError(f"{key}: {source if isinstance(source, str) else 'the list'} has no rows.")
    return rows


def _json_lines(key: str, path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    place = f"{path}, line {number}"
                    yield place, _parse(place, line)
    except OSError as error:
        raise UsageError(f"{key}: cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{key}: {path} is not UTF-8 text. Save it as UTF-8.") from error


def _parse(place: str, line: str) -> Any:
    try:
        return json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{place}: not JSON ({error.msg}, column {error.colno}). "
            'Each line should be one object, such as {"prompt": "..."}.'
        ) from error
    except ValueError as error:
        raise UsageError(f"{place}: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row: Row = {}
    for name, value in pairs:
        if name in row:
            raise ValueError(f"the key {name!r} appears twice")
        row[name] = value
    return row


def _as_row(place: str, item: Any, prompt_column: str) -> Row:
    if not isinstance(item, Mapping):
        row = {"prompt": item}
    elif prompt_column in item:
        row = {**item, "prompt": item[prompt_column]}
    else:
        raise UsageError(
            f"{place}: no column {prompt_column!r}. Name the prompt's column in "
            f"data.columns.prompt. {suggest(prompt_column, map(str, item))}"
        )
    if not isinstance(row["prompt"], str) and not _is_chat(row["prompt"]):
        raise UsageError(
            f"{place}: a prompt should be text, or a list of messages that each have a text "
            f"'role' and 'content'; found {row['prompt']!r:.80}."
        )
    if not isinstance(row["prompt"], str):
        _check_roles(place, row["prompt"])
    return row


def _check_roles(place: str, messages: Messages) -> None:
    """Many chat templates would write a misspelt role into the prompt as it stands."""
    for role in (message["role"] for message in messages):
        meant = "".join(filter(str.isalpha, normalize("NFKC", role).lower()))
        if meant != role and meant in ("system", "user", "assistant"):
            raise UsageError(f"{place}: the role {role!r} should be written {meant!r}.")


def _is_chat(prompt: Any) -> bool:
    return (
        isinstance(prompt, list)
        and bool(prompt)
        and all(
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and isinstance(message.get("content"), str)
            for message in prompt
        )
    )
