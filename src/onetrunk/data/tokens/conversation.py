"""A chat with all that its template reads beside the messages, and shortening it by whole turns."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Messages, Row
from onetrunk.data.columns.chats import message, with_system
from onetrunk.data.columns.messages import parse_json, without_nulls, wrap_function
from onetrunk.data.config import TextFormat, check_template_variables

CHAT_COLUMNS = ("system", "tools", "chat_template_kwargs")

_INSTRUCTORS = ("system", "developer")


class Conversation(NamedTuple):
    messages: Messages
    variables: Mapping[str, Any] = {}  # for the template: `tools`, `enable_thinking` and so on

    @classmethod
    def of_row(cls, row: Row, messages: Messages, form: TextFormat) -> "Conversation":
        """Join the messages with the row's chat columns, or else with the config's defaults."""
        if messages[0]["role"] not in _INSTRUCTORS:
            messages = with_system({"system": row.get("system") or form.system}, messages)
        variables = form.chat_template_kwargs | _read_variables(row.get("chat_template_kwargs"))
        default_tools = variables.pop("tools", None)
        if tools := _read_tools(row.get("tools")) or _read_tools(default_tools):
            variables["tools"] = tools
        return cls(messages, variables)

    def holding(self, messages: Messages) -> "Conversation":
        return self._replace(messages=messages)

    def followed_by(self, *turns: Row) -> "Conversation":
        return self.holding([*self.messages, *turns])

    def answered(self, text: str) -> "Conversation":
        """Add the text as an assistant's message, or continue a closing one."""
        if not self.ends_in_reply:
            return self.followed_by(message("assistant", text))
        *before, last = self.messages
        return self.holding([*before, last | {"content": last["content"] + text}])

    @property
    def ends_in_reply(self) -> bool:
        return self.messages[-1]["role"] == "assistant"

    @property
    def options(self) -> Row:
        """The template's variables other than the tools."""
        return {name: value for name, value in self.variables.items() if name != "tools"}

    @property
    def contents(self) -> list[str]:
        return [turn["content"] for turn in self.messages]

    def with_contents(self, contents: Iterable[str]) -> "Conversation":
        pairs = zip(self.messages, contents, strict=True)
        return self.holding([turn | {"content": text} for turn, text in pairs])

    def without_oldest(self, fits: Callable[["Conversation"], bool]) -> "Conversation":
        """Drop the fewest old turns with which the chat fits, or else all that can go.

        Whole exchanges go first, and then the rounds of tool use after the last question. The
        system message, that question and the last round stay, and no result loses its call.
        """
        turns, roles = self.messages, [turn["role"] for turn in self.messages]
        start = next((at for at, role in enumerate(roles) if role not in _INSTRUCTORS), 0)
        questions = [at for at, role in enumerate(roles) if role == "user"]
        if not questions:
            return self
        asked = questions[-1] + 1
        cuts = [(at, asked) for at in questions if at > start]
        cuts += [
            (asked - 1, at)
            for at in range(asked + 1, len(turns))
            if roles[at - 1 : at + 1] == ["tool", "assistant"] and "tool" in roles[at:]
        ]

        def cut(places: tuple[int, int]) -> Conversation:
            return self.holding([*turns[:start], *turns[places[0] : asked], *turns[places[1] :]])

        if not cuts:
            return self
        first_fitting = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda at: fits(cut(at)))
        return cut(cuts[first_fitting])


def _read_tools(value: Any) -> list[Row]:
    tools = parse_json(value) or []
    tools = list(map(parse_json, tools)) if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise UsageError(
            f"'tools' should be a list of JSON schemas; found {value!r:.80}. If the column is not "
            "meant for the chat template, rename it."
        )
    return [wrap_function(without_nulls(tool, keep=("default", "const"))) for tool in tools]


def _read_variables(value: Any) -> Row:
    variables = parse_json(value) or {}
    if not isinstance(variables, Mapping):
        raise UsageError(f"'chat_template_kwargs' should be a mapping; found {value!r:.80}.")
    try:
        return check_template_variables({k: v for k, v in variables.items() if v is not None})
    except ValueError as error:
        raise UsageError(f"'chat_template_kwargs' {error}.") from None
