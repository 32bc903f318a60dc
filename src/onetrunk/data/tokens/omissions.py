"""Finding what a chat template would leave out of a conversation."""

import json

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Row
from onetrunk.data.columns.messages import calls_of, reasoning_of, without_reasoning
from onetrunk.data.tokens.chat_template import ChatTemplate, Ending, mark
from onetrunk.data.tokens.conversation import Conversation
from onetrunk.data.tokens.markers import ThoughtTags

REMEDY = "Change the row with data.prepare, or name another template in data.chat_template."

_MOST_SHAPES = 4096


class Omissions:
    """Renders chats with a mark for each part. Chats of one shape are rendered once."""

    def __init__(self, template: ChatTemplate, tags: ThoughtTags | None) -> None:
        self._template = template
        self._tags = tags
        self._rendered: dict[tuple[str, Ending], str] = {}

    def marked_text(self, chat: Conversation, ending: Ending) -> str:
        turns = [self._mark_turn(at, turn) for at, turn in enumerate(chat.messages)]
        variables = {**chat.variables, "tools": "tools" in chat.variables}
        key = json.dumps([list(map(_shape, turns)), variables], default=str), ending
        if key not in self._rendered:
            if len(self._rendered) >= _MOST_SHAPES:
                self._rendered.clear()
            self._rendered[key] = self._template.render(chat.holding(turns), ending)
        return self._rendered[key]

    def keeps_reasoning(self, chat: Conversation) -> bool:
        """Tell whether the last turn's reasoning is written."""
        return mark(f"thought{len(chat.messages) - 1}") in self.marked_text(chat, "finished")

    def require_none(self, chat: Conversation, ending: Ending) -> None:
        """Refuse a chat of which a turn or a call is not written.

        An earlier turn may lose its reasoning, and a remark beside its calls, as it does in use.
        """
        text = self.marked_text(chat, ending)
        for at, turn in enumerate(chat.messages):
            calls = calls_of(turn)
            for number, call in enumerate(calls):
                if mark(f"call{at}x{number}") not in text:
                    raise _refusal(f"the call of {call['function']['name']!r:.60} in", at, turn)
            is_remark = calls and (ending != "finished" or at < len(chat.messages) - 1)
            if self._split(turn)[1].strip() and not is_remark and mark(f"text{at}") not in text:
                raise _refusal("the text of", at, turn)

    def _split(self, turn: Row) -> tuple[str, str]:
        if self._tags is None or turn["role"] != "assistant":
            return "", turn["content"]
        return self._tags.split(turn["content"])

    def _mark_turn(self, at: int, turn: Row) -> Row:
        block, answer = self._split(turn)
        thought = mark(f"thought{at}")
        content = self._tags.around(thought) if self._tags and block else ""
        marked = without_reasoning(turn)
        marked["content"] = content + mark(f"text{at}") * bool(answer.strip())
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": mark(f"call{at}x{number}")}}
            for number, call in enumerate(calls_of(turn))
        ]
        return marked | ({"reasoning_content": thought} if reasoning_of(turn) else {})


def _shape(marked: Row) -> object:
    return marked["role"], marked["content"], len(marked["tool_calls"]), sorted(marked)


def _refusal(what: str, at: int, turn: Row) -> UsageError:
    return UsageError(
        f"the chat template leaves out {what} message {at + 1}, whose role is "
        f"{turn['role']!r:.40}. {REMEDY}"
    )
