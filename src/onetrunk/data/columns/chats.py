"""Taking the prompt out of two responses that each begin with it."""

import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any
from unicodedata import normalize

from onetrunk.core.errors import UsageError, suggest
from onetrunk.data.columns.names import Messages, Row, as_text

_ROLES = ("system", "user", "assistant")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"} | {role: role for role in (*_ROLES, "tool")}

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


def as_reply(name: str, value: Any) -> str | Messages:
    """Read a response as text, or as a chat if it is several messages."""
    if not isinstance(value, list | Mapping):
        return as_text(name, value)
    chat = as_chat(repr(name), value if isinstance(value, list) else [value], or_text=True)
    if len(chat) > 1:
        return chat
    if chat[0]["role"] != "assistant":
        raise UsageError(
            f"{name!r} should be the assistant's, but its role is {chat[0]['role']!r}."
        )
    return chat[0]["content"]


def after_prompt(prompt: str | Messages | None, turns: Messages) -> Messages:
    """Build the whole chat from turns that either follow the prompt or repeat it."""
    opens_with_reply = turns[0]["role"] == "assistant"
    if isinstance(prompt, list):
        return prompt + turns if opens_with_reply or prompt[-1] not in turns else turns
    return [message("user", prompt), *turns] if prompt and opens_with_reply else turns


def with_system(row: Row, chat: Messages) -> Messages:
    """Prepend the system message that Alpaca and ShareGPT rows keep in a column of its own."""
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
    content = _join_parts(fields.get("content"))
    if not isinstance(fields.get("role"), str) or not isinstance(content, str):
        return {}
    _check_role(fields["role"])
    return {**fields, "content": content}


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    return "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None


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


def split_chats(chosen: str | Messages, rejected: str | Messages) -> tuple[Messages, str, str]:
    """Split a pair of chats into their shared turns and the two last replies."""
    if isinstance(chosen, str) or isinstance(rejected, str):
        raise UsageError("one of 'chosen' and 'rejected' is a whole chat, and the other is not.")
    for name, chat in (("chosen", chosen), ("rejected", rejected)):
        if chat[-1]["role"] != "assistant":
            raise UsageError(f"the chat in {name!r} should end with an assistant message.")
    if chosen[:-1] != rejected[:-1]:
        raise UsageError(
            "the chats in 'chosen' and 'rejected' should differ only in their last message. "
            "Cut both after the first reply that differs."
        )
    return chosen[:-1], chosen[-1]["content"], rejected[-1]["content"]
