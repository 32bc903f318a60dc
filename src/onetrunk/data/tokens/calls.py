"""Reading a reply's tool calls, in the form in which the chat template writes them.

The form is found by rendering calls with marks. The model's text is parsed, and never run.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Ids, Row
from onetrunk.data.columns.chats import message
from onetrunk.data.columns.messages import calls_of, parse_json
from onetrunk.data.tokens.arguments import JSON, cast, read_literal
from onetrunk.data.tokens.chat_template import QUESTION, WITH_TOOL, mark
from onetrunk.data.tokens.conversation import Conversation
from onetrunk.data.tokens.markers import TAG
from onetrunk.data.tokens.prompts import PromptEncoder

CALL_ID = re.compile(r"\b[A-Za-z0-9]{9}\b")  # Mistral's templates take no other

_Write = Callable[..., str]  # writes a turn with a call for each mapping of arguments

_NAMES, _IDS = (mark("first"), mark("second")), (mark("call1"), mark("call2"))
_NUMBERS = {mark("a"): 70001, mark("b"): 70002}
_TEXTS = {mark("a"): mark(1), mark("b"): mark(2)}
_PLACES = re.compile(r"Zq[ab12]qZ|7000[12]")
_NAME = r"(?P<name>[\w.-]++)"
_PROMPT_END = 64  # tokens that show whether a prompt has opened the thought block


def make_call(name: str, arguments: Any, call_id: str | None = None) -> Row:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call | {"id": call_id} if call_id else call


class CallReader:
    """Reads calls by the tokenizer's response template, or else by the chat template's form."""

    def __init__(self, encoder: PromptEncoder, options: Row) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self._probe = Conversation([QUESTION], options | WITH_TOOL)
        self._form: _JsonForm | _PairForm | None = None  # None: the response template is used
        has_own = self._tokenizer.response_template and encoder.form.chat_template is None
        self.is_usable = bool(has_own) and self._reads_back()
        for kind in (_JsonForm, _PairForm):
            if not self.is_usable:
                with suppress(ValueError):
                    self._form = kind(self._write)
                    self.is_usable = self._reads_back()

    def read(self, tools: list[Row], prompt: Ids, ids: Ids, text: str) -> Row:
        """Return a turn as a message. Raise a ValueError if one of its calls cannot be read."""
        if self._form is None:
            turn = self._parse_response(tools, prompt, ids)
        else:
            turn = self._scan(self._form, prompt, ids, text)
        if not turn.get("tool_calls"):
            return message("assistant", text)
        is_bare = isinstance(self._form, _PairForm) and not self._form.quote
        return turn | {"tool_calls": [_type_call(call, tools, is_bare) for call in calls_of(turn)]}

    def _parse_response(self, tools: list[Row], prompt: Ids, ids: Ids) -> Row:
        try:
            turn = self._tokenizer.parse_response(ids, prefix=prompt, tools=[*tools])
        except Exception as error:  # each response template fails in its own way
            raise ValueError("it is malformed or incomplete") from error
        return dict(turn) | message("assistant", str(turn.get("content") or "").strip())

    def _scan(self, form: "_JsonForm | _PairForm", prompt: Ids, ids: Ids, text: str) -> Row:
        """Find the calls outside the reasoning. The rest of the text is the content."""
        if not text.strip():
            return {}
        # The stop may be what closes the last call.
        whole = text.rstrip() + self._decode(ids).partition(text.strip())[2]
        sought, at = form.trigger, 0
        if tags := self._encoder.chats.tags:
            rest = rf"(?s:.*?)(?:{re.escape(TAG.findall(tags.closing)[0])}|\Z)"
            sought = f"(?P<thought>{_loosen(tags.opening)}{rest})|{sought}"
            if tags.is_open(self._decode(prompt[-_PROMPT_END:])):
                at = _expect(rest, whole, 0).end()
        calls, content, kept = [], "", 0
        while found := re.compile(sought).search(whole, at):
            at = found.end()
            if found.lastgroup == "thought":
                continue
            content += text[kept : found.start()]
            after = _expect(_loosen(form.opening), whole, found.start())
            while after.lastgroup != "end":
                call, after = form.read(whole, after.end())
                calls.append(call)
            at = kept = after.end()
        return message("assistant", (content + text[kept:]).strip()) | {"tool_calls": calls}

    def _write(self, *arguments: Row) -> str:
        """Write marked calls as the model would, or return "" if the template refuses them."""
        chats = self._encoder.chats
        with suppress(UsageError):
            text = chats.write_unended(self._probe, _make_turn(*arguments))
            return chats.tags.without_empty_block(text) if chats.tags else text
        return ""

    def _reads_back(self) -> bool:
        chats, turn = self._encoder.chats, _make_turn({"key": "two words"})
        with suppress(ValueError):
            prompt = self._encoder.tokens.bare_ids(chats.write_prompt(self._probe))
            ids = chats.encode_reply(self._probe, turn)
            calls = calls_of(self.read([], prompt, ids, chats.write_unended(self._probe, turn)))
            return [call["function"] for call in calls] == [turn["tool_calls"][0]["function"]]
        return False

    def _decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


class _JsonForm:
    """A call is a JSON object that holds the name and the arguments, or a name and then those."""

    def __init__(self, write: _Write) -> None:
        text = write(_NUMBERS)
        start, end, found = self._locate(text, _NAMES[0])
        self._keys = [  # of the name and the arguments, if one object holds both
            key
            for wanted in (_NAMES[0], _NUMBERS)
            for key, value in found.items()
            if parse_json(value) == wanted
        ]
        self._has_id = _IDS[0] in text[start:end]
        self.opening, self.trigger = _find_opening(text[:start])
        if self._keys and _is_common(self.opening):  # then its keys tell a call from other JSON
            keys = "".join(rf'(?>[^{{}}]*?"{re.escape(key)}"\s*:)' for key in self._keys)
            self.trigger += r"\s*" * bool(self.opening) + rf"\{{{keys}"
        join = ""
        if two := write(_NUMBERS, _NUMBERS):
            rest = two[self._locate(two, _NAMES[0])[1] :]
            join = rest[: self._locate(rest, _NAMES[1])[0]]
        self._after = _match_next("", join, text[end:], is_end_optional=True)
        # Models vary the words between a name and its arguments.
        next_call = "|".join(filter(None, (self.trigger, _loosen(join))))
        self._head = rf"{_NAME}(?P<gap>(?:(?!{next_call})[^{{])*+)(?=\{{)"

    def read(self, text: str, at: int) -> tuple[Row, re.Match[str]]:
        """Read one call, and match what follows it."""
        if self._keys:
            found, at = JSON.raw_decode(text, _expect(r"(?=\{)", text, at).end())
            name, arguments = map(found.get, self._keys)
            others = found.keys() - {*self._keys, "id", "type"}
            if not isinstance(name, str) or (arguments is None and others):
                raise ValueError('it needs the keys "{}" and "{}"'.format(*self._keys))
            ids = str(found.get("id"))
        else:
            head = _expect(self._head, text, at)
            arguments, at = JSON.raw_decode(text, head.end())
            name, ids = head["name"], head["gap"]
        own_id = CALL_ID.findall(ids)[:1] if self._has_id else []
        return make_call(name, arguments, *own_id), _expect(self._after, text, at)

    @staticmethod
    def _locate(text: str, name: str) -> tuple[int, int, Row]:
        """Find where a marked call starts and ends, and its object."""
        for brace in re.finditer(r"\{", text):
            with suppress(ValueError):
                found, end = JSON.raw_decode(text, brace.start())
                if found == _NUMBERS:
                    return text.rindex(name, 0, brace.start()), end, found
                if name in found.values() and _NUMBERS in map(parse_json, found.values()):
                    return brace.start(), end, found
        raise ValueError("the arguments are not JSON")


class _PairForm:
    """A call is a name, and then keys and values between tags or signs."""

    def __init__(self, write: _Write) -> None:
        def write_first(*arguments: Row) -> str:
            """Write what follows the first call's name, up to the second's."""
            rest = write(*arguments).rpartition(_NAMES[0])[2]
            return rest.rpartition(_NAMES[1])[0] if arguments[1:] else rest

        self.opening, self.trigger = _find_opening(write(_NUMBERS).rpartition(_NAMES[0])[0])
        to_key, to_number, after_number, _, closing = _PLACES.split(write_first(_NUMBERS))
        _, to_text, after_text, _, _ = _PLACES.split(write_first(_TEXTS))
        join = _PLACES.split(write_first(_NUMBERS, _NUMBERS))[-1]
        if _is_common(self.opening):  # then a name and its bracket tell a call from prose
            self.trigger += rf"\b{_NAME}{_loosen(to_key)}"
        self.quote = after_text.removesuffix(after_number)
        self._key = f"{_NAME}\\s*(?:{_loosen(to_number)}|{_loosen(to_text)})"
        self._after_name = _match_next(to_key, write_first({}, {}), write_first({}))
        self._after_value = _match_next(after_number, join, closing)
        self._padding = (  # which the template puts around a bare value
            to_text.removeprefix(to_text.rstrip()),
            after_text.removesuffix(after_text.lstrip()),
        )

    def read(self, text: str, at: int) -> tuple[Row, re.Match[str]]:
        """Read one call, and match what follows it."""
        name, arguments = _expect(_NAME, text, at), {}
        after = _expect(self._after_name, text, name.end())
        while after.lastgroup == "key":
            key = _expect(self._key, text, after.end())
            if self.quote:
                value, at = read_literal(text, key.end(), self.quote)
            else:
                found = re.compile(self._after_value).search(text, key.end())
                at = found.start() if found else len(text)
                value = text[key.end() : at].removeprefix(self._padding[0])
                value = value.removesuffix(self._padding[1])
            arguments[key["name"]] = value
            after = _expect(self._after_value, text, at)
        return make_call(name["name"], arguments), after


def _make_turn(*arguments: Row) -> Row:
    calls = list(map(make_call, _NAMES, arguments, _IDS))
    return message("assistant", "") | {"tool_calls": calls}


def _type_call(call: Row, tools: list[Row], is_bare: bool) -> Row:
    """Check a call's arguments, and give them the types that its tool declares."""
    name, arguments = call["function"]["name"], parse_json(call["function"]["arguments"])
    if not isinstance(arguments, Mapping):
        raise ValueError("its arguments should be an object")
    functions = (tool.get("function", {}) for tool in tools)
    tool: Row = next((function for function in functions if function.get("name") == name), {})
    schemas = tool.get("parameters", {}).get("properties", {})
    typed = {key: cast(value, schemas.get(key), is_bare) for key, value in arguments.items()}
    try:
        json.dumps([name, typed], ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError):
        raise ValueError("it holds a number or a character that JSON does not allow") from None
    return make_call(name, typed, call.get("id"))


def _find_opening(before: str) -> tuple[str, str]:
    """Return the fixed text before a first call, and a pattern for the part that announces it."""
    opening = re.split(r"Zq\w+qZ", before)[-1].strip()
    if opening != before.strip() and len(tags := TAG.findall(opening)) > 1:
        opening = opening[opening.index(tags[1]) :]  # the first ends a header, as for any message
    first = TAG.match(opening)
    return opening, _loosen(first[0] if first else opening.partition("\n")[0])


def _is_common(opening: str) -> bool:
    """Tell whether an opening is at most a few signs, which any answer may hold."""
    return not re.search(r"\w", opening)


def _match_next(key: str, call: str, end: str, is_end_optional: bool = False) -> str:
    """Make a pattern whose group tells what a separator leads to: a key, a call or the end."""
    leads = {"key": key, "call": call}
    ways = [rf"(?P<{to}>{_loosen(text)}\s*(?=[\w{{]))" for to, text in leads.items() if text]
    return "|".join([*ways, f"(?P<end>{_loosen(end)}{'|' * is_end_optional})"])


def _loosen(text: str) -> str:
    """Make a pattern for a text with any whitespace between its words and signs."""
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", text)))


def _expect(pattern: str, text: str, at: int) -> re.Match[str]:
    if found := re.compile(rf"\s*(?:{pattern})").match(text, at):
        return found
    rest = text[at:].strip()
    raise ValueError(f"it has the wrong form at {rest[:30]!r}" if rest else "it is incomplete")
