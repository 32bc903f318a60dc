"""Reading chats, and taking the prompt out of two responses that each begin with it."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from os.path import commonprefix
from typing import Any
from unicodedata import normalize

from onetrunk.core.errors import UsageError, suggest
from onetrunk.data.columns.messages import parse_json, read_content, reasoning_of
from onetrunk.data.columns.names import Messages, Row, as_text

_ROLES = ("system", "user", "assistant")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"} | {role: role for role in (*_ROLES, "tool")}

_WRITTEN_CHAT = re.compile(r"""\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")
_WRITTEN_TEXTS = re.compile(r"""\[\s*['"].*['"]\s*\]\s*$""", re.DOTALL)
_HUMAN = re.compile(r"(^|\n\n)Human:")
_ASSISTANT = "\n\nAssistant:"


def as_chat(what: str, value: Any, *, or_text: bool = False) -> Messages:
    chat = [_parse_message(turn) for turn in value] if isinstance(value, list) else []
    if not chat or not all(chat):
        raise UsageError(
            f"{what} should be {'text, or ' if or_text else ''}a list of messages that each have "
            f"a text 'role' and 'content'; found {_culprit(value, chat)!r:.80}."
        )
    return chat


def parse_cell(name: str, cell: Any) -> Any:
    """Parse a chat, or a list of references, that pandas or JSON wrote into a table's cell."""
    pattern = _WRITTEN_TEXTS if name == "references" else _WRITTEN_CHAT
    if not isinstance(cell, str) or not pattern.match(cell):
        return cell
    if name != "references" and not re.search(r"""['"](role|from)['"]\s*:""", cell):
        return cell
    if isinstance(parsed := parse_json(cell), list):
        return parsed
    # NumPy prints an array without commas, and Python would join its texts into one.
    if name != "references" or not re.search(r"""['"]\s+['"]""", cell):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    raise UsageError(
        f"{name!r} looks like a list that was printed into a cell, and cannot be read back: "
        f"{cell!r:.80}. Save the rows as JSON Lines."
    )


def as_reply(name: str, value: Any) -> str | Messages:
    """Read a response as text, or as the messages that it is."""
    if not isinstance(value, list | Mapping):
        return as_text(name, value)
    chat = as_chat(repr(name), value if isinstance(value, list) else [value], or_text=True)
    if len(chat) == 1 and chat[0]["role"] != "assistant":
        raise UsageError(
            f"{name!r} should be the assistant's, but its role is {chat[0]['role']!r}."
        )
    return chat


def after_prompt(prompt: str | Messages | None, turns: Messages) -> Messages:
    """Build the whole chat from turns that either follow the prompt or repeat it."""
    opens_with_reply = turns[0]["role"] == "assistant"
    if isinstance(prompt, list):
        return prompt + turns if opens_with_reply or prompt[-1] not in turns else turns
    return [message("user", prompt), *turns] if prompt and opens_with_reply else turns


def repeats(prompt: str | Messages | None, turns: Messages) -> bool:
    """Tell whether turns that may open with a greeting hold the prompt already."""
    if isinstance(prompt, list):
        return turns[: len(prompt)] == prompt
    return len(turns) > 1 and (turns[1]["role"], turns[1]["content"]) == ("user", prompt)


def start_of_replies(chat: Messages, end: int) -> int:
    """Move an index back over the assistant's turns before it, so that no prompt ends in one."""
    start = end
    while start and chat[start - 1]["role"] == "assistant":
        start -= 1
    return start or end


def with_system(row: Row, chat: Messages) -> Messages:
    """Prepend the system message that a row keeps in a column of its own."""
    if not row.get("system") or chat[0]["role"] == "system":
        return chat
    return [message("system", as_text("system", row["system"])), *chat]


def alpaca_text(row: Row) -> str:
    parts = [as_text(name, row[name]) for name in ("instruction", "input") if name in row]
    return "\n\n".join(part for part in parts if part.strip())


def alpaca_chat(row: Row) -> Messages:
    history, chat = row.get("history") or [], []
    for exchange in history if isinstance(history, list) else [history]:
        if not isinstance(exchange, list | tuple) or len(exchange) != 2:
            raise UsageError(
                f"'history' should be a list of [instruction, response]; found {exchange!r:.80}."
            )
        asked, answered = (as_text("history", text) for text in exchange)
        chat += [message("user", asked), message("assistant", answered)]
    return with_system(row, [*chat, message("user", alpaca_text(row))])


def message(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def _culprit(value: Any, chat: Messages) -> Any:
    """Find the faulty message, which in a long chat would be cut from the error."""
    return value[chat.index({})] if any(chat) else value


def _parse_message(turn: Any) -> Row:
    """Normalise a turn, keeping other keys such as a name. Return {} if it is no message."""
    if not isinstance(turn, Mapping):
        return {}
    fields = {name: value for name, value in turn.items() if value is not None}  # Arrow's padding
    if "role" not in fields and isinstance(fields.get("from"), str):
        fields["role"] = _sharegpt_role(fields.pop("from"))
        fields.setdefault("content", fields.pop("value", None))
    if fields.get("content") is None and (fields.get("tool_calls") or reasoning_of(fields)):
        fields["content"] = ""
    content = read_content(fields.get("content"))
    if not isinstance(fields.get("role"), str) or content is None:
        return {}
    _check_role(fields["role"])
    return fields | content


def _sharegpt_role(speaker: str) -> str:
    if speaker not in _SHAREGPT_ROLES:
        raise UsageError(f"unknown speaker {speaker!r}. {suggest(speaker, _SHAREGPT_ROLES)}")
    return _SHAREGPT_ROLES[speaker]


def _check_role(role: str) -> None:
    """Refuse a misspelt role, which many chat templates would write out as it stands."""
    if role not in _ROLES:
        meant = "".join(filter(str.isalpha, normalize("NFKC", role).lower()))
        if meant in _ROLES:
            raise UsageError(f"the role {role!r} should be written {meant!r}.")


def split_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """Split a pair of texts into their shared prompt and the two responses."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071 (by character is what is meant)
    if _ASSISTANT in shared and _HUMAN.search(shared):
        cut = shared.rindex(_ASSISTANT) + len(_ASSISTANT)
    else:
        cut = _word_boundary(chosen, rejected, len(shared))
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _word_boundary(chosen: str, rejected: str, shared: int) -> int:
    """Find the end of the last shared word that both texts go on from.

    Tokenizers join a space to the word after it, so the space goes to the responses.
    """
    last = min(shared, len(chosen.rstrip()) - 1, len(rejected.rstrip()) - 1)
    for cut in range(last, 0, -1):
        if chosen[cut].isspace() and rejected[cut].isspace() and not chosen[cut - 1].isspace():
            return cut
    return 0


def count_shared(chosen: Messages, rejected: Messages) -> int:
    """Count the turns of a pair's prompt: those before the first reply from which it differs."""
    for name, chat in (("chosen", chosen), ("rejected", rejected)):
        if chat[-1]["role"] != "assistant":
            raise UsageError(f"the chat in {name!r} should end with an assistant message.")
    pairs = list(zip(chosen, rejected, strict=False))
    shared = next((at for at, (one, other) in enumerate(pairs) if one != other), len(pairs) - 1)
    while shared and any(turn["role"] != "assistant" for turn in pairs[shared]):
        shared -= 1
    if not shared:
        raise UsageError(
            "the chats in 'chosen' and 'rejected' should have the same prompt, and differ from a "
            "reply onwards."
        )
    return shared
