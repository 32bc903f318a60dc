"""Rendering a chat template, with each message in the form that this template reads.

No template is known by name. What one reads is found by rendering marks in place of texts.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Literal

from transformers import PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Row
from onetrunk.data.columns.chats import message
from onetrunk.data.columns.messages import (
    PARTS,
    REASONING_KEYS,
    calls_of,
    parse_json,
    reasoning_of,
    without_reasoning,
)
from onetrunk.data.tokens.conversation import Conversation

Ending = Literal["finished", "cued", "continued"]

BUNDLED = Path(__file__).with_name("chatml-tools.jinja")  # data.chat_template names it by its stem


def mark(name: object) -> str:
    """Make a text that no template writes or alters, and that is valid as a function's name."""
    return f"Zq{name}qZ"


QUESTION, ANSWER = message("user", mark("question")), message("assistant", mark("answer"))
_ID = "call00001"  # Mistral's templates want nine characters
_FUNCTION = {"name": mark("function"), "arguments": {"key": mark("argument")}}
CALL = message("assistant", "") | {"tool_calls": [{"id": _ID, "function": _FUNCTION}]}
RESULT = message("tool", mark("result")) | {"tool_call_id": _ID, "name": mark("function")}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key."}}}
_TOOL = {"name": "tool", "description": "Tool.", "parameters": _PARAMETERS}
WITH_TOOL = {"tools": [{"type": "function", "function": _TOOL}]}


def writes_date(tokenizer: PreTrainedTokenizerBase) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def _write_clock(day: date) -> str:
    """Write a macro that takes the place of `strftime_now`. A function cannot be passed in."""
    values = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpRSTuUwWxXyYzZ"}
    values |= {f"%-{code}": str(int(values[f"%{code}"])) for code in "dHIjmMS"}
    filled = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n"


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, day: str | None) -> None:
        self.tokenizer = tokenizer
        self._clock = _write_clock(date.fromisoformat(day) if day else date.today())
        self._content_forms: dict[str, set[str]] = {}

    def render(self, chat: Conversation, ending: Ending = "finished") -> str:
        return self.render_as_given(chat.holding(list(map(self._adapt, chat.messages))), ending)

    def try_render(self, chat: Conversation, ending: Ending = "finished") -> str:
        """Render a chat, or return "" if the template refuses it."""
        with suppress(UsageError):
            return self.render(chat, ending)
        return ""

    def render_as_given(self, chat: Conversation, ending: Ending = "finished") -> str:
        options = dict(chat.variables)
        try:
            if writes_date(self.tokenizer):
                source = self.tokenizer.get_chat_template(None, options.get("tools"))
                options["chat_template"] = self._clock + source
            text = self.tokenizer.apply_chat_template(
                chat.messages,
                tokenize=False,
                add_generation_prompt=ending == "cued",
                continue_final_message=ending == "continued",
                **options,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise UsageError(f"the chat template refuses these messages: {error}") from error
        return str(text)

    def _adapt(self, turn: Row) -> Row:
        written = self._adapt_content(turn)
        if reasoning := reasoning_of(turn):
            written |= dict.fromkeys(REASONING_KEYS, reasoning)
            if self._thinks_in_parts:
                written = without_reasoning(written)
                written["content"] = _thinking_parts(reasoning, turn["content"])
        if calls := calls_of(turn):
            return _with_calls(written, calls, *self._call_form)
        written.pop("tool_calls", None)  # some templates take the key alone for a call
        return written

    def _adapt_content(self, turn: Row) -> Row:
        written = dict(turn)
        texts = written.pop(PARTS, [])
        if "".join(texts) != turn["content"]:  # it had one part, or has been cut since
            texts = [turn["content"]]
        forms = self._forms_of(turn["role"])
        if "parts" in forms and len(texts) > 1:
            written["content"] = _text_parts(*texts)
        elif "part" in forms and "text" not in forms:
            written["content"] = _text_parts(turn["content"])
        return written

    def _forms_of(self, role: str) -> set[str]:
        """Find the forms of a role's content that the template writes: text, a part, or parts."""
        if role not in self._content_forms:
            before = {"assistant": [QUESTION], "tool": [QUESTION, CALL]}.get(role, [])
            after = [QUESTION] if not before and role != "user" else []
            before, after = (list(map(self._adapt, turns)) for turns in (before, after))
            own = RESULT if role == "tool" else {"role": role}
            both = mark(1) + mark(2)
            contents = {
                "text": both,
                "part": _text_parts(both),
                "parts": _text_parts(mark(1), mark(2)),
            }
            self._content_forms[role] = {
                form
                for form, content in contents.items()
                if _shows(self._probe(*before, own | {"content": content}, *after), 1, 2)
            }
        return self._content_forms[role]

    @cached_property
    def _thinks_in_parts(self) -> bool:
        in_field = self._adapt_content(ANSWER) | dict.fromkeys(REASONING_KEYS, mark(1))
        in_parts = ANSWER | {"content": _thinking_parts(mark(1), mark(2))}
        question = self._adapt(QUESTION)
        if _shows(self._probe(question, in_field), 1):
            return False
        return _shows(self._probe(question, in_parts), 1, 2)

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether the template needs arguments as JSON text, and null for no content."""
        question, caller = self._adapt(QUESTION), self._adapt_content(CALL)
        for as_text, as_null in product((False, True), repeat=2):
            call = _with_calls(caller, calls_of(CALL), as_text, as_null)
            text = self._probe(question, call, variables=WITH_TOOL)
            if mark("argument") in text and str(_FUNCTION["arguments"]) not in text:
                return as_text, as_null
        return False, False

    def _probe(self, *turns: Row, variables: Mapping[str, Any] | None = None) -> str:
        with suppress(UsageError):
            return self.render_as_given(Conversation(list(turns), variables or {}))
        return ""


def _shows(text: str, *names: object) -> bool:
    """Tell whether the marks were written as text, and not inside a printed list of parts."""
    is_printed = re.search(r"""["']type["']: ?["'](text|thinking)["']""", text)
    return not is_printed and all(mark(name) in text for name in names)


def _text_parts(*texts: str) -> list[Row]:
    return [{"type": "text", "text": text} for text in texts]


def _thinking_parts(reasoning: str, text: str) -> list[Row]:
    return [{"type": "thinking", "thinking": reasoning}, *_text_parts(text)]


def _with_calls(turn: Row, calls: list[Row], as_text: bool, as_null: bool) -> Row:
    def adapt(call: Row) -> Row:
        arguments = call["function"]["arguments"]
        if as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        elif not as_text and isinstance(parsed := parse_json(arguments), Mapping):
            arguments = parsed
        return call | {"function": call["function"] | {"arguments": arguments}}

    content = None if as_null and not turn["content"] else turn["content"]
    return turn | {"content": content, "tool_calls": list(map(adapt, calls))}
