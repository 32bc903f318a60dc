"""Recognising the shape of a row, and giving it the standard columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onetrunk.errors import UsageError
from onetrunk.rows import chats
from onetrunk.rows.columns import (
    as_text,
    as_texts,
    first_present,
    missing_column,
    null_column,
    without_markers,
)
from onetrunk.rows.pairs import split_chats, split_texts
from onetrunk.rows.record import STANDARD_COLUMNS, Purpose, Row, Standard

_REPLIES = ("completion", "chosen", "rejected")


@dataclass(frozen=True)
class Normaliser:
    columns: Mapping[Standard, str | list[str]]
    markers: list[str]
    purpose: Purpose
    templated: bool

    def __call__(self, item: Any) -> Row:
        original = self._with_named_columns(item)
        # Arrow pads rows with null, so recognition takes null for absent.
        row = {name: value for name, value in original.items() if value is not None}
        self._check_types(row)
        self._recognise_alpaca(row)
        self._recognise_pair(row)
        self._recognise_chat(row)
        self._complete_for_purpose(row, original)
        if self.markers:
            row |= {name: self._stripped(row[name]) for name in STANDARD_COLUMNS if name in row}
        return {name: original[name] for name in original if name not in STANDARD_COLUMNS} | row

    def _with_named_columns(self, item: Any) -> Row:
        if isinstance(item, Mapping):
            row = dict(item)
            return row | {
                name: first_present(row, name, paths) for name, paths in self.columns.items()
            }
        if self.purpose == "pairs":
            raise UsageError(f"a pair needs the columns chosen and rejected; found {item!r:.80}.")
        if self.purpose == "prompts":
            return {"prompt": item}
        return {"messages" if isinstance(item, list) else "text": item}

    def _check_types(self, row: Row) -> None:
        if not isinstance(row.get("prompt", ""), str):
            row["prompt"] = chats.as_chat("a prompt", row["prompt"], or_text=True)
        if "messages" in row:
            row["messages"] = chats.as_chat("'messages'", row["messages"])
        elif isinstance(row.get("conversations"), list) and "text" not in self.columns:
            chat = chats.as_chat("'conversations'", row["conversations"])
            row["messages"] = chats.with_system(row, chat)
        for name in _REPLIES:
            if name in row:
                row[name] = chats.as_reply(name, row[name])
        if "references" in row:
            row["references"] = as_texts("references", row["references"])

    def _recognise_alpaca(self, row: Row) -> None:
        if "instruction" not in row or "text" in self.columns or "messages" in self.columns:
            return
        if "prompt" not in row:
            row["prompt"] = chats.alpaca_text(row) if self.templated else chats.alpaca_chat(row)
        if "output" in row and "completion" not in row:
            row["completion"] = chats.as_reply("output", row["output"])

    def _recognise_pair(self, row: Row) -> None:
        """Whole chats. Whole texts wait until nothing else has given the row a prompt."""
        sides = [row[name] for name in ("chosen", "rejected") if name in row]
        if not any(isinstance(side, list) for side in sides):
            return
        shared, *replies = split_chats(sides[0], sides[-1])
        row |= zip([name for name in ("chosen", "rejected") if name in row], replies, strict=False)
        keeps_text = self.templated or "prompt" in self.columns
        if not (keeps_text and isinstance(row.get("prompt"), str)):
            row["prompt"] = chats.after_prompt(row.get("prompt"), shared)

    def _recognise_chat(self, row: Row) -> None:
        if isinstance(row.get("completion"), list):
            turns = row.pop("completion")
            row["messages"] = chats.after_prompt(row.get("prompt"), turns)
            if "prompt" in row and turns[0]["role"] == "assistant":
                row["completion"] = turns[0]["content"]  # the reply to the row's own prompt
        elif self.purpose == "demonstrations" and self._names_a_completion(row):
            self._prompt_from_messages(row)
            row.pop("messages", None)
        if "text" not in self.columns:
            self._prompt_from_messages(row)

    def _names_a_completion(self, row: Row) -> bool:
        """Whether `columns` says that the row is a prompt and a completion, not its `messages`."""
        is_named = "completion" in self.columns or "prompt" in self.columns
        return is_named and "completion" in row and "messages" not in self.columns

    def _prompt_from_messages(self, row: Row) -> None:
        if "messages" in row and "prompt" not in row:
            *before, last = row["messages"]
            if before and last["role"] == "assistant":
                row["prompt"] = before
                row.setdefault("completion", last["content"])
            else:
                row["prompt"] = row["messages"]

    def _complete_for_purpose(self, row: Row, original: Row) -> None:
        has_prompt = "prompt" in row or "prompt" in original
        if not has_prompt and "chosen" in row and "rejected" in row and not self._reads_text():
            parts = split_texts(row["chosen"], row["rejected"])
            row["prompt"], row["chosen"], row["rejected"] = parts
        if self.purpose == "demonstrations":
            self._complete_demonstration(row, original)
        elif self.purpose == "pairs":
            _require(row, original, "chosen", "rejected", "prompt")
        elif "prompt" not in row and "prompt" not in original and "text" in row:
            row["prompt"] = row["text"] = as_text("text", row["text"])
        else:
            _require(row, original, "prompt")
        if "prompt" in row and not self._reads_text():
            _require(row, original, *(name for name in _REPLIES if original.get(name, "") is None))

    def _reads_text(self) -> bool:
        return "text" in self.columns and self.purpose != "pairs"

    def _complete_demonstration(self, row: Row, original: Row) -> None:
        if self._reads_text() and "text" in row:  # what would outrank the text has to go
            row.pop("messages", None)
            row.pop("completion", None)
        elif "messages" in row:
            return
        elif "prompt" in row:
            if "completion" not in original:
                for fallback in (*row.get("references", [])[:1], row.get("chosen")):
                    if fallback is not None:
                        row.setdefault("completion", fallback)
            if "completion" in row:
                return
            if "instruction" in row and original.get("output", "") is None:
                raise null_column("'output'")
            if "text" not in row or "prompt" in self.columns:
                _require(row, original, "completion")
        elif "text" not in row or "completion" in self.columns:
            nulls = [name for name in ("messages", "text") if original.get(name, "") is None]
            _require(row, original, *nulls, "prompt")
        row["text"] = as_text("text", row["text"])

    def _stripped(self, value: Any) -> Any:
        if isinstance(value, str):
            return without_markers(value, self.markers)
        if isinstance(value, list):
            return [self._stripped(one) for one in value]
        if isinstance(value, dict) and "content" in value:
            return {**value, "content": self._stripped(value["content"])}
        return value


def _require(row: Row, original: Row, *names: str) -> None:
    for name in names:
        if name not in row:
            raise null_column(repr(name)) if name in original else missing_column(original, name)
