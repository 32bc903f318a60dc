"""The text of an episode: its first prompt, reading each reply, and what is appended after it.

Sampled ids are only ever appended to, even where the template would rewrite earlier turns.
"""

import json
import re
from bisect import bisect_right
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple
from uuid import uuid4

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Ids, Messages, Row
from onetrunk.data.columns.chats import message
from onetrunk.data.columns.messages import calls_of
from onetrunk.data.tokens.calls import CALL_ID, CallReader, make_call
from onetrunk.data.tokens.chat_template import ANSWER, BUNDLED, CALL, QUESTION, RESULT, mark
from onetrunk.data.tokens.conversation import Conversation
from onetrunk.data.tokens.markers import find_markers
from onetrunk.data.tokens.prompts import PromptEncoder

_REMEDY = f"Name another in data.chat_template, such as the bundled {BUNDLED.stem}."
_CUT = "\n[truncated]"
_CHARACTERS_A_TOKEN = 8
# No result can hold these marks, and no id depends on them.
_REPLY, _GAP = mark(uuid4().hex), mark(uuid4().hex)


class Reply(NamedTuple):
    message: Row
    fault: str | None  # tells the model why a call could not be read


class TurnWriter:
    def __init__(self, encoder: PromptEncoder, max_result_tokens: int) -> None:
        self._encoder = encoder
        self._chats = encoder.chats
        self._tokens = encoder.tokens
        self._limit = max_result_tokens
        self._readers: dict[str, CallReader] = {}

    def check(self, tools: list[Row]) -> None:
        """Raise a UsageError unless the model's format can hold episodes with these tools."""
        form = self._encoder.form
        if not self._encoder.continues:
            raise UsageError("Episodes need a causal model, and this one is an encoder-decoder.")
        if form.chat is False or form.format_version == 1:
            key = "data.chat: false" if form.chat is False else "data.format_version: 1"
            raise UsageError(f"An episode is a chat, which `{key}` rules out. Remove that key.")
        if not self._encoder.tokenizer.chat_template:
            raise UsageError(
                "An episode is a chat, and the tokenizer has no chat template. Name one in "
                f"data.chat_template, such as the bundled {BUNDLED.stem}."
            )
        try:
            lack = self._find_lack(self._chats.open({"tools": tools}, [QUESTION]))
        except UsageError as error:
            raise UsageError(f"Cannot write an episode: {error}. {_REMEDY}") from error
        if lack:
            raise UsageError(f"The chat template {lack}. {_REMEDY}")

    def open(self, row: Row, tools: list[Row], observation: str | None) -> tuple[Conversation, Ids]:
        """Write the first prompt. The observation ends its last message, and is never cut."""
        row = row | {"tools": tools} if tools else row
        prompt = row.get("prompt") or ""
        turns = [message("user", prompt)] if isinstance(prompt, str) else prompt
        if any(turn["content"].strip() for turn in turns):
            chat, ids = self._fit(row, is_extended=bool(tools or observation))
            if not observation:
                return chat, ids
        elif observation is None:
            raise UsageError(
                "the episode has no prompt. Give its row one, or return text from the "
                "environment's reset."
            )
        else:
            chat = self._chats.open(row, turns)
            self._chats.check_prompt(chat)
        *before, last = chat.contents
        observation = _mend(observation)
        guarded = chat.with_contents([*before, last + self._guard(observation)])
        ids = self._encode(self._chats.write_prompt(guarded))
        return chat.with_contents([*before, last + observation]), ids

    def read(self, chat: Conversation, prompt: Ids, ids: Ids, text: str) -> Reply:
        """Read a sampled turn as a message. If one of its calls is faulty, it has none."""
        tools, plain = chat.variables.get("tools"), message("assistant", text)
        if not tools or not (reader := self._find_reader(chat)).is_usable:
            return Reply(plain, None)
        try:
            return Reply(reader.read(tools, prompt, ids, text), None)
        except json.JSONDecodeError as error:
            cause = f"its JSON is invalid ({error.msg.removesuffix(' at')})"
        except RecursionError:
            cause = "it is nested too deeply"
        except ValueError as error:
            cause = str(error).removesuffix(".")
        return Reply(plain, f"The tool call could not be read: {cause}.")

    def between(
        self, chat: Conversation, reply: Row, ids: Ids, answers: Messages
    ) -> tuple[Messages, Ids]:
        """Return the answers as cut, and the ids from the end of `ids` to the next reply."""
        answers = [answer | {"content": self._cut(answer["content"])} for answer in answers]
        ends, text = self._write_between(chat, reply, answers)
        is_ended = any(self._tokens.bare_ids(end)[-1:] in ([], ids[-1:]) for end in ends)
        # The text is encoded after its end token, since that decides on a leading space.
        start = len(self._tokens.bare_ids(ends[0])) - (not is_ended)
        return answers, self._encode(ends[0] + text)[start:]

    def _find_lack(self, chat: Conversation) -> str | None:
        """Say what the template fails to do for an episode that opens with this chat."""
        if "tools" not in chat.variables:
            text = self._write_between(chat, ANSWER, [QUESTION])[1]
            return None if QUESTION["content"] in text else "leaves out a user's second message"
        without = chat._replace(variables=chat.options)
        if self._chats.write_prompt(chat) == self._chats.write_prompt(without):
            return "leaves out the tools"
        if not self._find_reader(chat).is_usable:
            return "leaves out calls, or writes them in a form that cannot be read back"
        text = self._write_between(chat, CALL, [RESULT])[1]
        return None if RESULT["content"] in text else "leaves out the tools' results"

    def _fit(self, row: Row, is_extended: bool) -> tuple[Conversation, Ids]:
        """Encode a row's own prompt, within its limit."""
        if self._encoder.form.template is not None and isinstance(row["prompt"], str):
            ids, chat = self._encoder.fit_question(row, set())
        else:
            ids, chat = self._encoder.fit_prompt(row, set())
        if chat is None and is_extended:
            raise UsageError(
                "the prompt has been through the chat template already, so tools and observations "
                "cannot be added to it. Give the user's text alone, or messages."
            )
        return chat or self._chats.open(row, [QUESTION | {"content": row["prompt"]}]), ids

    def _find_reader(self, chat: Conversation) -> CallReader:
        key = json.dumps(chat.options, default=str)
        if key not in self._readers:
            self._readers[key] = CallReader(self._encoder, chat.options)
        return self._readers[key]

    def _write_between(
        self, chat: Conversation, reply: Row, answers: Messages
    ) -> tuple[list[str], str]:
        """Return the tokens that may end the reply, the template's first, and the text after it."""
        chat = chat.holding(chat.messages[:-1]) if chat.ends_in_reply else chat
        stand_in, text = self._render_after(chat, reply, answers)
        _, found, text = text.rpartition(_REPLY)
        end = self._chats.find_ends(chat).of(stand_in)
        written = [token for token in (end.token, end.in_history) if token and token in text]
        if found and written and end.missing != "":
            return [written[0], end.token], text.partition(written[0])[2]
        # The template ends this turn with no token, so the model adds its own.
        tail = self._chats.write_unended(chat, stand_in).rpartition(_REPLY)[2]
        if not (found and text.startswith(tail)):
            raise UsageError("the chat template drops a reply when another message follows")
        return [end.token], text.removeprefix(tail)

    def _render_after(self, chat: Conversation, reply: Row, answers: Messages) -> tuple[Row, str]:
        """Render the answers after a marked stand-in for the reply, and return that too."""
        own_ids = [str(call.get("id")) for call in calls_of(reply)]
        turns, calls = [], []
        for at, answer in enumerate(answers):
            turn = answer | {"content": self._guard(answer["content"])}
            if turn["role"] == "tool":  # a fault gets a call too, since templates look for one
                is_own = at < len(own_ids) and CALL_ID.fullmatch(own_ids[at])
                turn["tool_call_id"] = own_ids[at] if is_own else f"call{at + 1:05}"
                turn["name"] = self._guard(_mend(turn.get("name") or "tool"))
                calls.append(make_call(turn["name"], {"key": _REPLY}, turn["tool_call_id"]))
            turns.append(turn)

        def render(calls: list[Row]) -> tuple[Row, str]:
            stand_in = message("assistant", "" if calls else _REPLY) | {"tool_calls": calls}
            return stand_in, self._chats.write_prompt(chat.followed_by(stand_in, *turns), True)

        with suppress(UsageError):
            return render(calls)
        return render(calls[:1])  # some templates take one call a turn

    def _cut(self, text: str) -> str:
        """Cut a text so that it fits the limit with its note. Only its start is ever read."""

        def count(part: str) -> int:
            return len(self._encode(self._guard(_mend(part))))

        size = _CHARACTERS_A_TOKEN * self._limit
        while count(text[:size]) <= self._limit:
            if size >= len(text):
                return _mend(text)
            size *= 2
        sizes = range(1, min(size, len(text)))
        kept = bisect_right(sizes, self._limit, key=lambda size: count(text[:size] + _CUT))
        return _mend(text[:kept]) + _CUT

    def _guard(self, text: str) -> str:
        """Put a gap into each marker, so that `_encode` spells it out."""
        return self._marker_start.sub(rf"\g<0>{_GAP}", text)

    def _encode(self, text: str) -> Ids:
        first, *later = text.split(_GAP)
        following = (token for piece in later for token in self._tokens.following_ids(piece))
        return [*self._tokens.bare_ids(first), *following]

    @cached_property
    def _marker_start(self) -> re.Pattern[str]:
        """Matches the first character of each marker."""
        rests: dict[str, list[str]] = {}
        for marker in find_markers(self._encoder.tokenizer).values():
            rests.setdefault(re.escape(marker[0]), []).append(re.escape(marker[1:]))
        starts = (f"{first}(?={'|'.join(own)})" for first, own in rests.items())
        return re.compile("|".join(starts) or "(?!)")


def _mend(text: str) -> str:
    """Replace the halves of surrogate pairs, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
