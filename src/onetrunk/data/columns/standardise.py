"""Recognising the shape of a row, and giving it the standard columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.data.columns import chats
from onetrunk.data.columns.chats import split_texts
from onetrunk.data.columns.messages import turns_column, with_standard_tool_turns, without_nulls
from onetrunk.data.columns.names import (
    ABSENT,
    RATINGS,
    REPLIES,
    SOURCE_COLUMN,
    STANDARD_COLUMNS,
    Messages,
    Purpose,
    Row,
    Standard,
    add_folded_names,
    as_list,
    as_text,
    as_texts,
    first_present,
    look_up,
    strip_markers,
)
from onetrunk.data.columns.purposes import complete_for

_RECOGNISED = frozenset([*STANDARD_COLUMNS, "instruction", "conversations"])
_CHATS = ("prompt", "messages", "conversations", *REPLIES, "rejected_response", "rejected_messages")
_LISTS = frozenset([*_CHATS, "references"])
_TEXTS = (*STANDARD_COLUMNS, *map(turns_column, REPLIES))
_PLAIN_TEXTS: dict[Purpose, tuple[str, ...]] = {
    "prompts": ("prompt",),
    "demonstrations": ("prompt", "completion"),
    "pairs": ("prompt", "chosen", "rejected"),
}
# The other columns from which some shape takes text.
SHAPE_COLUMNS = frozenset([*_CHATS, "input", "output", "history", "question", "system", "tools"])


@dataclass(frozen=True)
class Normaliser:
    columns: Mapping[Standard, str | list[str]]
    markers: list[str]
    purpose: Purpose
    template_fields: list[str] | None
    keeps_whole_messages: bool = True  # version 1 of the text format read only a reply's text
    is_padded: bool = False  # with Arrow's null keys
    is_table: bool = False  # whose cells may hold lists as text
    label: str | None = None  # of the source, if rows are to carry it

    @property
    def templated(self) -> bool:
        return self.template_fields is not None

    def __call__(self, item: Any) -> Row:
        original = self._with_named_columns(item)
        if self.label is not None and original.get(SOURCE_COLUMN) is None:
            original[SOURCE_COLUMN] = self.label
        if self.is_table and self.keeps_whole_messages:
            for name in _LISTS.intersection(original):
                original[name] = chats.parse_cell(name, original[name])
        if self._is_complete(original):
            return original
        # Arrow pads rows with null, so recognition takes null for absent.
        row = {name: value for name, value in original.items() if value is not None}
        if self.keeps_whole_messages:
            self._standardise_turns(row)
            self._convert_rejected_response(row)
        self._check_types(row)
        self._fill_from_template(row)
        self._fill_from_question(row)
        self._split_chat_pair(row)
        self._convert_several_replies(row)
        if not ("text" in self.columns and "text" in row and self.purpose != "pairs"):
            self._convert_alpaca(row)
            self._split_messages(row)
            if "prompt" not in original:
                _split_text_pair(row)
        complete_for(self.purpose, row, original, self.columns)
        if self.markers:
            row |= {name: self._strip_markers(row[name]) for name in _TEXTS if name in row}
        return {name: original[name] for name in original if name not in STANDARD_COLUMNS} | row

    def infers_prompt(self, item: Any) -> bool:
        """Tell whether the prompt is only what the two texts of a pair happen to share."""
        row = self._with_named_columns(item)
        self._fill_from_template(row)
        self._fill_from_question(row)
        return not row.keys() & {"prompt", "instruction"} and isinstance(row.get("chosen"), str)

    def _is_complete(self, row: Row) -> bool:
        """Tell whether a row is plain texts under the standard names, as most are."""
        if (texts := _PLAIN_TEXTS.get(self.purpose)) is None:
            return False
        for name in texts:
            if not isinstance(row.get(name), str):
                return False
        return not self.markers and len(_RECOGNISED.intersection(row)) == len(texts)

    def _with_named_columns(self, item: Any) -> Row:
        if isinstance(item, (dict, Mapping)):
            row = dict(item)
            add_folded_names(row)
            for name in self.template_fields or ():
                if name not in row and (value := look_up(row, name)) is not ABSENT:
                    row[name] = value
            if not self.columns:
                return row
            found = {
                name: first_present(row, name, paths) for name, paths in self._column_paths.items()
            }
            return row | {name: value for name, value in found.items() if value is not ABSENT}
        if self.purpose == "pairs":
            raise UsageError(f"a pair needs the columns chosen and rejected; found {item!r:.80}.")
        if rating := RATINGS.get(self.purpose):
            raise UsageError(f"a row needs a text and its {rating}, or a pair; found {item!r:.80}.")
        if self.purpose in ("prompts", "episodes"):
            return {"prompt": item}
        return {"messages" if isinstance(item, list) else "text": item}

    @cached_property
    def _column_paths(self) -> Mapping[Standard, str | list[str]]:
        """The columns that the config names. Rows that are only prompted with may lack a rating."""
        optional = set(RATINGS.values()) - {RATINGS.get(self.purpose)}
        return {
            name: [*as_list(paths), name] if name in optional else paths
            for name, paths in self.columns.items()
        }

    def _fill_from_template(self, row: Row) -> None:
        """Give rewards and logs a `prompt` where the template reads only other columns."""
        fields = self.template_fields or []
        if fields and "prompt" not in row and "instruction" not in row and set(fields) <= set(row):
            row["prompt"] = "\n".join(str(row[name]) for name in fields)

    def _fill_from_question(self, row: Row) -> None:
        """Take a pair's `question` as its prompt, unless both sides begin with it."""
        question, sides = row.get("question"), [row.get("chosen"), row.get("rejected")]
        has_prompt = row.keys() & {"prompt", "instruction", "messages", "conversations"}
        if has_prompt or not self.keeps_whole_messages or not question or None in sides:
            return
        if isinstance(question, list):
            row["prompt"] = chats.as_chat("'question'", question, or_text=True)
        elif not all(isinstance(side, str) and side.startswith(str(question)) for side in sides):
            row["prompt"] = as_text("question", question)

    def _standardise_turns(self, row: Row) -> None:
        for name in (*_CHATS, "tools") if self.is_padded else ():
            if name in row:
                row[name] = without_nulls(row[name])
        for name in _CHATS:
            if isinstance(value := row.get(name), list):
                row[name] = with_standard_tool_turns(value)
            elif isinstance(value, Mapping) and name in REPLIES:
                row[name] = with_standard_tool_turns([value])

    def _convert_rejected_response(self, row: Row) -> None:
        """Read ms-swift's pair, in which the row itself ends in the chosen response."""
        if self.purpose not in ("pairs", *RATINGS) or "chosen" in row:
            return
        names = ("rejected", "rejected_response", "rejected_messages")
        name = next((name for name in names if name in row), None)
        if name is None or RATINGS.get(self.purpose) in row:
            return
        if whole := row.get("messages") or row.get("conversations"):
            chosen, rejected = chats.as_chat("'messages'", whole), chats.as_reply(name, row[name])
            if len(chosen) < 2 or chosen[-1]["role"] != "assistant":
                return
            if isinstance(rejected, str):
                rejected = [chats.message("assistant", rejected)]
            if name != "rejected_messages" and rejected[0] != chosen[0]:  # it is only the reply
                rejected = self._whole_chat(chosen[:-1], rejected)
            row["chosen"], row["rejected"] = chosen, rejected
        elif "completion" in row:
            row["chosen"], row["rejected"] = row["completion"], row[name]

    def _check_types(self, row: Row) -> None:
        if not isinstance(row.get("prompt", ""), str):
            row["prompt"] = chats.as_chat("a prompt", row["prompt"], or_text=True)
        if "messages" in row:
            row["messages"] = chats.as_chat("'messages'", row["messages"])
        for name in REPLIES:
            if name in row:
                self._read_reply(row, name, chats.as_reply(name, row[name]))
        if "references" in row:
            row["references"] = as_texts("references", row["references"])

    def _read_reply(self, row: Row, name: str, reply: str | Messages) -> None:
        """Unwrap a single message. Several stay a list, until their prompt is known."""
        if isinstance(reply, list) and len(reply) == 1:
            self._set_reply(row, name, reply)
        else:
            row[name] = reply

    def _set_reply(self, row: Row, name: str, turns: Messages) -> None:
        """Give the column the assistant's text, and keep the messages if they hold more."""
        said = (turn["content"] for turn in turns if turn["role"] == "assistant")
        row[name] = "\n\n".join(filter(None, said))
        row.pop(turns_column(name), None)
        if self.keeps_whole_messages and turns != [chats.message("assistant", row[name])]:
            row[turns_column(name)] = turns

    def _whole_chat(self, prompt: str | Messages | None, turns: Messages) -> Messages:
        if self.keeps_whole_messages and prompt and chats.repeats(prompt, turns):
            return turns
        return chats.after_prompt(prompt, turns)

    def _split_chat_pair(self, row: Row) -> None:
        sides = {name: row[name] for name in ("chosen", "rejected") if name in row}
        several = [side for side in sides.values() if isinstance(side, list)]
        if not several:
            return
        if len(several) < len(sides) and several[0][0]["role"] != "assistant":
            raise UsageError(
                "one of 'chosen' and 'rejected' is a whole chat, and the other is not."
            )
        prompt = row.get("prompt")
        if prompt is None and all(side[0]["role"] == "assistant" for side in several):
            prompt = _open_chat(row)
        for name, side in sides.items():
            if isinstance(side, str):
                side = row.get(turns_column(name)) or [chats.message("assistant", side)]
            sides[name] = self._whole_chat(prompt, side)
        whole = list(sides.values())
        start = self._start_of_replies(whole[0], chats.count_shared(whole[0], whole[-1]))
        for name, chat in sides.items():
            self._set_reply(row, name, chat[start:])
        wants_text = self.templated or "prompt" in self.columns
        if not (wants_text and isinstance(prompt, str)):
            row["prompt"] = whole[0][:start]

    def _convert_several_replies(self, row: Row) -> None:
        if not isinstance(row.get("completion"), list):
            return
        turns, prompt = row.pop("completion"), row.get("prompt")
        row["messages"] = chat = self._whole_chat(prompt, turns)
        if self.keeps_whole_messages and isinstance(prompt, list) and chat[: len(prompt)] == prompt:
            given = [
                turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt
            ]
            row["messages"] = given + chat[len(prompt) :]
        if "prompt" in row and turns[0]["role"] == "assistant":
            self._set_reply(row, "completion", turns[:1])  # the reply to the row's own prompt

    def _convert_alpaca(self, row: Row) -> None:
        if "instruction" not in row or "messages" in self.columns:
            return
        if "prompt" not in row:
            row["prompt"] = chats.alpaca_text(row) if self.templated else chats.alpaca_chat(row)
        if "output" in row and "completion" not in row:
            self._read_reply(row, "completion", chats.as_reply("output", row["output"]))
            self._convert_several_replies(row)

    def _split_messages(self, row: Row) -> None:
        if "messages" not in row and isinstance(row.get("conversations"), list):
            chat = chats.as_chat("'conversations'", row["conversations"])
            row["messages"] = chats.with_system(row, chat)
        if "messages" in row and "prompt" not in row:
            row["prompt"] = chat = row["messages"]
            if len(chat) > 1 and chat[-1]["role"] == "assistant":
                start = self._start_of_replies(chat, len(chat) - 1)
                row["prompt"] = chat[:start]
                if "completion" not in row:
                    self._set_reply(row, "completion", chat[start:])

    def _start_of_replies(self, chat: Messages, end: int) -> int:
        return chats.start_of_replies(chat, end) if self.keeps_whole_messages else end

    def _strip_markers(self, value: Any) -> Any:
        if isinstance(value, str):
            return strip_markers(value, self.markers)
        if isinstance(value, list):
            return [self._strip_markers(one) for one in value]
        if isinstance(value, dict) and "content" in value:
            return {**value, "content": self._strip_markers(value["content"])}
        return value


def _open_chat(row: Row) -> Messages | None:
    """Return the row's chat if it waits for a reply."""
    if not isinstance(given := row.get("messages") or row.get("conversations"), list):
        return None
    chat = chats.as_chat("'messages'", given)
    return None if chat[-1]["role"] == "assistant" else chat


def _split_text_pair(row: Row) -> None:
    if "prompt" not in row and "chosen" in row and "rejected" in row:
        row["prompt"], row["chosen"], row["rejected"] = split_texts(row["chosen"], row["rejected"])
