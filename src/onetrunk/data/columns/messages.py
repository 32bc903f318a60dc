"""The parts of a message: its text, its reasoning and its tool calls."""

import json
from collections.abc import Container, Mapping
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import Messages, Row

# Templates disagree on the name.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PARTS = "content_parts"  # the texts that `content` was joined from, if there were several

_CALLERS = ("function_call", "tool_call")
_TOOLS = ("observation", "tool_response", "function_response")


def read_content(content: Any) -> Row | None:
    """Return the keys that a message gets from its content, or None if that is not text."""
    if isinstance(content, str):
        return {"content": content}
    if not isinstance(content, list):
        return None
    texts: list[Any] = []
    thoughts: list[Any] = []
    for part in content:
        if not isinstance(part, Mapping):
            texts.append(part)
        elif part.get("type") in REASONING_KEYS:
            thoughts.append(part.get(part["type"]) or part.get("text"))
        else:
            texts.append(part.get("text"))
    if not all(isinstance(text, str) for text in texts + thoughts):
        return None
    found: Row = {"content": "".join(texts)} | ({PARTS: texts} if len(texts) > 1 else {})
    return found | ({REASONING_KEYS[0]: "".join(thoughts)} if thoughts else {})


def reasoning_of(turn: Row) -> str:
    texts = (turn.get(key) for key in REASONING_KEYS)
    return next((text for text in texts if isinstance(text, str) and text.strip()), "")


def without_reasoning(turn: Row) -> Row:
    return {key: value for key, value in turn.items() if key not in REASONING_KEYS}


def calls_of(turn: Row) -> list[Row]:
    """Return a turn's tool calls, each as `{type, function: {name, arguments}}`."""
    calls = parse_json(turn.get("tool_calls") or [])
    return [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _read_call(call: Any) -> Row:
    call = wrap_function(call) if isinstance(call, Mapping) else {"function": call}
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UsageError(f"a tool call should have a function's 'name'; found {function!r:.80}.")
    arguments = function.get("arguments")
    function = _present(function) | {"arguments": {} if arguments in (None, "") else arguments}
    return {"type": "function", **call, "function": function}


def wrap_function(entry: Mapping[str, Any]) -> Row:
    """Put a bare call or tool under `function`, where templates look for it."""
    entry = _present(entry)
    if "function" in entry or "name" not in entry:
        return entry
    outer: Row = {key: entry.pop(key) for key in ("type", "id") if key in entry}
    return {"type": "function", **outer, "function": entry}


def _present(mapping: Mapping[str, Any]) -> Row:
    return {key: value for key, value in mapping.items() if value is not None}


def parse_json(value: Any) -> Any:
    """Parse a value that is JSON text, and return any other as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def without_nulls(value: Any, keep: Container[str] = ()) -> Any:
    """Remove null keys at any depth. Arrow gives each mapping the keys of all the others."""
    if isinstance(value, list):
        return [without_nulls(item, keep) for item in value]
    if isinstance(value, Mapping):
        return {k: without_nulls(v, keep) for k, v in value.items() if v is not None or k in keep}
    return value


def with_standard_tool_turns(turns: list[Any]) -> list[Any]:
    """Rewrite the tool speakers of ShareGPT and ms-swift as calls and `tool` messages."""
    rewritten: list[Any] = []
    for turn in turns:
        if not isinstance(turn, Mapping):
            rewritten.append(turn)
            continue
        speaker, content = _speaker(turn), turn.get("content") or turn.get("value") or ""
        rest = {k: v for k, v in turn.items() if k not in ("from", "role", "content", "value")}
        if speaker in _TOOLS:
            rewritten.append({**rest, "role": "tool", "content": content})
        elif speaker in _CALLERS:
            caller = {**rest, "role": "assistant"}
            follows_remark = rewritten and _speaker(rewritten[-1]) in ("assistant", "gpt")
            if follows_remark and _marks(rewritten[-1]) == _marks(turn):
                caller = dict(rewritten.pop())  # a remark and the calls after it are one turn
            calls = calls_of(caller) + calls_of({"tool_calls": content or [content]})
            rewritten.append(caller | {"tool_calls": calls})
        elif turn.get("function_call") and not turn.get("tool_calls"):  # OpenAI's earlier form
            rewritten.append({**turn, "tool_calls": [parse_json(turn["function_call"])]})
        else:
            rewritten.append(turn)
    return rewritten


def _speaker(turn: Any) -> Any:
    return turn.get("role") or turn.get("from") if isinstance(turn, Mapping) else None


def _marks(turn: Mapping[str, Any]) -> list[Any]:
    return [1 if turn.get(key) is None else turn[key] for key in ("weight", "loss")]


def is_imitated(turn: Row) -> bool:
    """Tell whether a turn is the assistant's, and not marked as one to leave unlearned."""
    if turn["role"] != "assistant":
        return False
    marks = {key: turn[key] for key in ("weight", "loss") if key in turn}
    for key, value in marks.items():
        if value not in (0, 1):
            raise UsageError(f"a message's {key!r} should be 0 or 1; found {value!r:.60}.")
    return all(marks.values())


def says_anything(turn: Row) -> bool:
    return bool(turn["content"].strip() or turn.get("tool_calls") or reasoning_of(turn))


def is_more_than_text(turns: Messages) -> bool:
    return len(turns) > 1 or bool(turns[0].get("tool_calls") or reasoning_of(turns[0]))


def as_plain_text(turns: Messages) -> str:
    """Write turns out without a template: a line for each reasoning, text and call."""
    lines = []
    for turn in turns:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in calls_of(turn))
        lines += [reasoning_of(turn), turn["content"], *calls]
    return "\n".join(filter(None, lines))


def turns_column(name: str) -> str:
    """Name the column that holds a response's whole messages, where its text is not all of it."""
    return f"{name}_turns"


def reply_of(row: Row, name: str) -> str | Messages:
    return row.get(turns_column(name)) or row[name]
