"""Holding a causal model's rows to `seq_length`, which in trlX limits a whole sample."""

import logging
from dataclasses import dataclass
from typing import Any

from onetrunk.core.types import Row

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cutter:
    tokenizer: Any
    keeps_end: bool

    def rows(self, key: str, rows: list[Row], length: int) -> list[Row]:
        room = length - self.tokenizer.num_special_tokens_to_add()
        cut = [self._row(row, room) for row in rows]
        if count := sum(new != old for new, old in zip(cut, rows, strict=True)):
            logger.warning(f"{key}: shortened {count} to fit train.seq_length.")
        return cut

    def _row(self, row: Row, room: int) -> Row:
        if "text" in row:  # data.max_completion_tokens cuts an end, and leaves out the EOS
            return {**row, "text": self._text(row["text"], room - 1)} if self.keeps_end else row
        if "completion" not in row:
            return {**row, "prompt": self._text(row["prompt"], room)}
        room -= 1  # for the EOS
        kept, other = ("completion", "prompt") if self.keeps_end else ("prompt", "completion")
        first = self._text(row[kept], room - 1)
        return {**row, kept: first, other: self._text(row[other], room - len(self._ids(first)))}

    def _text(self, text: str, room: int) -> str:
        """Cut text can encode to more tokens than it was decoded from."""
        ids = self._ids(text)
        if len(ids) <= room:
            return text
        for size in range(max(room, 1), 0, -1):
            text = self.tokenizer.decode(ids[-size:] if self.keeps_end else ids[:size])
            if len(self._ids(text)) <= room:
                break
        return text

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
