"""A chat's messages as labelled texts, for the terminal and the report."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.messages import calls_of, reasoning_of


class Turn(NamedTuple):
    role: str  # empty for plain text
    text: str


def list_turns(messages: list[dict[str, Any]]) -> Iterator[Turn]:
    """Yield each message's reasoning, its text and each of its calls."""
    for message in messages:
        if reasoning := reasoning_of(message):
            yield Turn("reasoning", reasoning)
        calls = _write_calls(message)
        if message.get("content") or not calls:
            yield Turn(str(message.get("role", "")), as_text(message.get("content")))
        yield from (Turn("call", call) for call in calls)


def as_text(content: Any) -> str:
    text = content or ""
    return text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)


def _write_calls(message: dict[str, Any]) -> list[str]:
    try:
        functions = [call["function"] for call in calls_of(message)]
    except UsageError:  # a log may hold anything
        return [as_text(message["tool_calls"])]
    return [f"{function['name']}({as_text(function['arguments'])})" for function in functions]
