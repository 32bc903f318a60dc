"""Recognising the shape of a row, and giving it the standard columns that its purpose needs."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

from onetrunk.core.errors import UsageError
from onetrunk.data.columns import chats
from onetrunk.data.columns.chats import split_texts
from onetrunk.data.columns.messages import turns_column, with_standard_tool_turns, without_nulls
from onetrunk.data.columns.names import (
    ABSENT,
    REPLIES,
    STANDARD_COLUMNS,
    Messages,
    Purpose,
    Row,
    Standard,
    add_folded_names,
    as_text,
    as_texts,
    first_present,
    fold_name,
    missing_column,
    null_column,
    strip_markers,
)

_RECOGNISED = frozenset([*STANDARD_COLUMNS, "instruction", "conversations"])
_CHATS = ("prompt", "messages", "conversations", *REPLIES, "rejected_response", "rejected_messages")
_TEXTS = (*STANDARD_COLUMNS, *map(turns_column, REPLIES))
_PLAIN_TEXTS: dict[Purpose, tuple[str, ...]] = {
    "prompts": ("prompt",),
    "demonstrations": ("prompt", "completion"),
    "pairs": ("prompt", "chosen", "rejected"),
}

_LARGEST_REWARD = 1e38


@dataclass(frozen=True)
class Normaliser:
    columns: Mapping[Standard, str | list[str]]
    markers: list[str]
    purpose: Purpose
    template_fields: list[str] | None
    keeps_whole_messages: bool = True  # version 1 of the text format read only a reply's text
    is_padded: bool = False  # with Arrow's null keys

    @property
    def templated(self) -> bool:
        return self.template_fields is not None

    @property
    def known_columns(self) -> set[str]:
        """The folded names of the columns that a row's text can come from."""
        named = [[paths] if isinstance(paths, str) else paths for paths in self.columns.values()]
        names = chain(STANDARD_COLUMNS, ["instruction"], self.template_fields or [], *named)
        return set(map(fold_name, names))

    def __call__(self, item: Any) -> Row:
        original = self._with_named_columns(item)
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
                if name not in row and fold_name(name) in row:
                    row[name] = row[fold_name(name)]
            if not self.columns:
                return row
            found = {
                name: first_present(row, name, paths) for name, paths in self._column_paths.items()
            }
            return row | {name: value for name, value in found.items() if value is not ABSENT}
        if self.purpose == "pairs":
            raise UsageError(f"a pair needs the columns chosen and rejected; found {item!r:.80}.")
        if self.purpose == "rewarded":
            raise UsageError(f"a row needs a text and its reward, or a pair; found {item!r:.80}.")
        if self.purpose == "prompts":
            return {"prompt": item}
        return {"messages" if isinstance(item, list) else "text": item}

    @cached_property
    def _column_paths(self) -> Mapping[Standard, str | list[str]]:
        """The columns that the config names. Rows that are only prompted with may lack a reward."""
        paths = self.columns.get("reward")
        if paths is None or self.purpose == "rewarded":
            return self.columns
        candidates = [paths] if isinstance(paths, str) else paths
        return {**self.columns, "reward": [*candidates, "reward"]}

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
        if self.purpose not in ("pairs", "rewarded") or "chosen" in row:
            return
        names = ("rejected", "rejected_response", "rejected_messages")
        name = next((name for name in names if name in row), None)
        if name is None or (self.purpose == "rewarded" and "reward" in row):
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


def demonstration_kind(row: Row) -> Literal["messages", "completion", "text"]:
    """Name the column to learn from, in a row that was read for "demonstrations"."""
    if "messages" in row:
        return "messages"
    return "completion" if "prompt" in row and "completion" in row else "text"


def _open_chat(row: Row) -> Messages | None:
    """Return the row's chat if it waits for a reply."""
    if not isinstance(given := row.get("messages") or row.get("conversations"), list):
        return None
    chat = chats.as_chat("'messages'", given)
    return None if chat[-1]["role"] == "assistant" else chat


def _split_text_pair(row: Row) -> None:
    if "prompt" not in row and "chosen" in row and "rejected" in row:
        row["prompt"], row["chosen"], row["rejected"] = split_texts(row["chosen"], row["rejected"])


def complete_for(purpose: Purpose, row: Row, original: Row, named: Container[str]) -> None:
    """Fill in the columns that the purpose needs from their stand-ins, or refuse the row.

    `row` has no nulls. `original` is the row as given, which tells a null column from a missing
    one. `named` holds the standard columns that the config names.
    """
    if purpose == "rewarded":
        purpose = "pairs" if is_pair(row) else "demonstrations"
        if purpose == "demonstrations":
            _require(row, original, "reward")
            row["reward"] = _as_reward(row["reward"])
        elif "reward" in named and "reward" in row:
            raise UsageError(
                "data.columns.reward does not apply to a pair, whose sides get 1 and -1. To rate "
                "one text, name it in data.columns.completion."
            )
    if purpose == "demonstrations" and "text" in named and "text" in row:
        row["text"] = as_text("text", row["text"])
        for outranking in ("messages", "completion"):
            row.pop(outranking, None)
        return
    if purpose == "demonstrations":
        _complete_demonstration(row, original, named)
    elif purpose == "pairs":
        _require(row, original, "chosen", "rejected", "prompt")
    elif "prompt" not in row and "prompt" not in original and "text" in original:
        _require(row, original, "text")
        row["prompt"] = row["text"] = as_text("text", row["text"])
    else:
        _require(row, original, "prompt")
    if "prompt" in row:
        _require(row, original, *_nulls(original, *REPLIES))


def is_labelled_bad(row: Row) -> bool:
    """Tell whether a row is an example of what not to write, as in unpaired preference data."""
    label = row.get("label")
    is_false = label is False or (isinstance(label, str) and label.lower() == "false")
    return is_false and str(row.get("completion")).strip().lower() != "false"


def is_pair(row: Row) -> bool:
    """Tell a preference pair from a single text with its own reward."""
    has_own_reward = "reward" in row and ("completion" in row or "text" in row)
    return ("chosen" in row or "rejected" in row) and not has_own_reward


def rewards_of(row: Row) -> list[float]:
    """Return the reward of each text in a row that was read for "rewarded"."""
    return [1.0, -1.0] if is_pair(row) else [row["reward"]]


def _as_reward(value: object) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if abs(number := float(value)) < _LARGEST_REWARD:  # type: ignore[arg-type]
            return number
    raise UsageError(f"'reward' should be a finite number, but is {value!r:.60}.")


def _complete_demonstration(row: Row, original: Row, named: Container[str]) -> None:
    if "messages" in row:
        if _is_named_exchange(row, original, named):
            del row["messages"]
        return
    if "prompt" in row:
        for stand_in in (*row.get("references", ()), row.get("chosen")):
            if stand_in is not None and "completion" not in original:
                row.setdefault("completion", stand_in)
        is_chosen = "completion" not in original and not row.get("references")
        if is_chosen and turns_column("chosen") in row:
            row[turns_column("completion")] = row[turns_column("chosen")]
        if "completion" in row:
            return
        if "instruction" in row:
            _require(row, original, *_nulls(original, "output"))
    # Naming either half says that the rows are not plain text, whatever else they hold.
    if "text" in row and "prompt" not in named and "completion" not in named:
        row["text"] = as_text("text", row["text"])
        return
    _require(row, original, *_nulls(original, "prompt", "completion", "messages", "text"))
    missing = missing_column(original, "completion" if "prompt" in row else "prompt")
    raise UsageError(f"{missing} To train on whole texts, set data.columns.text.")


def _is_named_exchange(row: Row, original: Row, named: Container[str]) -> bool:
    """Tell whether the config asks for a prompt and one reply, in spite of `messages`."""
    is_named = ("prompt" in named or "completion" in named) and "messages" not in named
    reply = original.get("completion")
    is_several = isinstance(reply, list) and len(reply) > 1  # then `messages` was made of it
    return is_named and "completion" in row and not is_several


def _nulls(original: Row, *names: str) -> list[str]:
    return [name for name in names if name in original and original[name] is None]


def _require(row: Row, original: Row, *names: str) -> None:
    for name in names:
        if name not in row:
            raise null_column(repr(name)) if name in original else missing_column(original, name)
