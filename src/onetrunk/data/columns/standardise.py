"""Recognising the shape of a row, and giving it the standard columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

from onetrunk.core.errors import UsageError
from onetrunk.data.columns import chats
from onetrunk.data.columns.chats import split_chats, split_texts
from onetrunk.data.columns.names import (
    ABSENT,
    add_folded_names,
    as_texts,
    first_present,
    fold_name,
    without_markers,
)
from onetrunk.data.columns.needs import complete_for
from onetrunk.data.sources.record import REPLIES, STANDARD_COLUMNS, Purpose, Row, Standard

_RECOGNISED = frozenset([*STANDARD_COLUMNS, "instruction", "conversations"])
_PLAIN_TEXTS: dict[Purpose, tuple[str, ...]] = {
    "prompts": ("prompt",),
    "demonstrations": ("prompt", "completion"),
    "pairs": ("prompt", "chosen", "rejected"),
}


@dataclass(frozen=True)
class Normaliser:
    columns: Mapping[Standard, str | list[str]]
    markers: list[str]
    purpose: Purpose
    template_fields: list[str] | None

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
        _check_types(row)
        self._from_template_fields(row)
        self._from_chat_pair(row)
        _from_several_replies(row)
        if not ("text" in self.columns and "text" in row and self.purpose != "pairs"):
            self._from_alpaca(row)
            self._from_messages(row)
            if "prompt" not in original:
                _from_text_pair(row)
        complete_for(self.purpose, row, original, self.columns)
        if self.markers:
            row |= {name: self._stripped(row[name]) for name in STANDARD_COLUMNS if name in row}
        return {name: original[name] for name in original if name not in STANDARD_COLUMNS} | row

    def infers_prompt(self, item: Any) -> bool:
        """Whether the prompt is only what the two texts of a pair happen to share."""
        row = self._with_named_columns(item)
        self._from_template_fields(row)
        return not row.keys() & {"prompt", "instruction"} and isinstance(row.get("chosen"), str)

    def _is_complete(self, row: Row) -> bool:
        """Most rows are plain texts under the standard names, and need no recognition."""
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
            found = {name: first_present(row, name, paths) for name, paths in self._named.items()}
            return row | {name: value for name, value in found.items() if value is not ABSENT}
        if self.purpose == "pairs":
            raise UsageError(f"a pair needs the columns chosen and rejected; found {item!r:.80}.")
        if self.purpose == "rewarded":
            raise UsageError(f"a row needs a text and its reward, or a pair; found {item!r:.80}.")
        if self.purpose == "prompts":
            return {"prompt": item}
        return {"messages" if isinstance(item, list) else "text": item}

    @cached_property
    def _named(self) -> Mapping[Standard, str | list[str]]:
        """Rows that are only prompted with may lack their reward."""
        paths = self.columns.get("reward")
        if paths is None or self.purpose == "rewarded":
            return self.columns
        return {
            **self.columns,
            "reward": [*([paths] if isinstance(paths, str) else paths), "reward"],
        }

    def _from_template_fields(self, row: Row) -> None:
        """A template that reads other columns needs no `prompt`. Rewards and logs get those."""
        fields = self.template_fields or []
        if fields and "prompt" not in row and "instruction" not in row and set(fields) <= set(row):
            row["prompt"] = "\n".join(str(row[name]) for name in fields)

    def _from_chat_pair(self, row: Row) -> None:
        sides = [name for name in ("chosen", "rejected") if name in row]
        if not any(isinstance(row[name], list) for name in sides):
            return
        shared, *replies = split_chats(row[sides[0]], row[sides[-1]])
        row.update(zip(sides, replies, strict=False))
        wants_text = self.templated or "prompt" in self.columns
        if not (wants_text and isinstance(row.get("prompt"), str)):
            row["prompt"] = chats.after_prompt(row.get("prompt"), shared)

    def _from_alpaca(self, row: Row) -> None:
        if "instruction" not in row or "messages" in self.columns:
            return
        if "prompt" not in row:
            row["prompt"] = chats.alpaca_text(row) if self.templated else chats.alpaca_chat(row)
        if "output" in row and "completion" not in row:
            row["completion"] = chats.as_reply("output", row["output"])
            _from_several_replies(row)

    def _from_messages(self, row: Row) -> None:
        if "messages" not in row and isinstance(row.get("conversations"), list):
            chat = chats.as_chat("'conversations'", row["conversations"])
            row["messages"] = chats.with_system(row, chat)
        if "messages" in row and "prompt" not in row:
            *before, last = row["messages"]
            if before and last["role"] == "assistant":
                row["prompt"] = before
                row.setdefault("completion", last["content"])
            else:
                row["prompt"] = row["messages"]

    def _stripped(self, value: Any) -> Any:
        if isinstance(value, str):
            return without_markers(value, self.markers)
        if isinstance(value, list):
            return [self._stripped(one) for one in value]
        if isinstance(value, dict) and "content" in value:
            return {**value, "content": self._stripped(value["content"])}
        return value


def demonstration_kind(row: Row) -> Literal["messages", "completion", "text"]:
    """What there is to learn from a row that was read for "demonstrations"."""
    if "messages" in row:
        return "messages"
    return "completion" if "prompt" in row and "completion" in row else "text"


def _check_types(row: Row) -> None:
    if not isinstance(row.get("prompt", ""), str):
        row["prompt"] = chats.as_chat("a prompt", row["prompt"], or_text=True)
    if "messages" in row:
        row["messages"] = chats.as_chat("'messages'", row["messages"])
    for name in REPLIES:
        if name in row:
            row[name] = chats.as_reply(name, row[name])
    if "references" in row:
        row["references"] = as_texts("references", row["references"])


def _from_several_replies(row: Row) -> None:
    if isinstance(row.get("completion"), list):
        turns = row.pop("completion")
        row["messages"] = chats.after_prompt(row.get("prompt"), turns)
        if "prompt" in row and turns[0]["role"] == "assistant":
            row["completion"] = turns[0]["content"]  # the reply to the row's own prompt


def _from_text_pair(row: Row) -> None:
    if "prompt" not in row and "chosen" in row and "rejected" in row:
        row["prompt"], row["chosen"], row["rejected"] = split_texts(row["chosen"], row["rejected"])
