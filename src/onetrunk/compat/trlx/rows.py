"""trlX's prompts and samples as rows, cut to `seq_length`, which limits a whole sample."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Row
from onetrunk.scoring.rewards.scorer import as_plain

logger = logging.getLogger(__name__)


def prompt_rows(
    key: str, prompts: Iterable[Any], opening: str | None, is_rollout: bool
) -> list[Row]:
    """Make a row of each prompt. Its other keys go into `extra`, lest `reward` mean something."""
    rows = []
    for at, prompt in enumerate(prompts):
        extra = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
        if not isinstance(text := extra.pop("prompt", None), str):
            raise UsageError(f"{key}[{at}] should be a string, or a dict with one in 'prompt'.")
        rows.append({"prompt": text or opening, "extra": extra, "is_rollout": is_rollout})
    return rows


def sample_rows(samples: Sequence[Any], rewards: Any, opening: str | None) -> list[Row]:
    """Make rows of samples. A rewarded text, or an output without a prompt, answers `opening`."""
    scores = None if rewards is None else as_plain(rewards)
    if scores is not None and len(scores) != len(samples):
        raise UsageError(f"There are {len(samples)} samples and {len(scores)} rewards.")
    rows: list[Row] = []
    for at, sample in enumerate(samples):
        reward = {} if scores is None else {"reward": scores[at]}
        if not isinstance(sample, str):
            rows += [row | reward for row in _split_turns(at, sample, opening)]
        elif reward and opening:
            rows.append({"prompt": opening, "completion": sample} | reward)
        else:
            rows.append({"text": sample} | reward)
    if len(rows) > len(samples):
        logger.warning(
            "Each output of a dialogue is learned as a sample of its own, with the dialogue's "
            "reward and an EOS."
        )
    return rows


def _split_turns(at: int, sample: Any, opening: str | None) -> list[Row]:
    parts = list(sample) if isinstance(sample, Iterable) else []
    if not parts or len(parts) % 2 or not all(isinstance(part, str) for part in parts):
        raise UsageError(f"samples[{at}] should be a string, or strings [prompt, output, ...].")
    ends = range(1, len(parts), 2)
    return [{"prompt": "".join(parts[:end]) or opening, "completion": parts[end]} for end in ends]


@dataclass(frozen=True)
class Cutter:
    tokenizer: Any
    keeps_end: bool

    def cut_rows(self, key: str, rows: list[Row], length: int) -> list[Row]:
        room = length - self.tokenizer.num_special_tokens_to_add()
        cut = [self._cut_row(row, room) for row in rows]
        if count := sum(new != old for new, old in zip(cut, rows, strict=True)):
            logger.warning(f"{key}: shortened {count} to fit train.seq_length.")
        return cut

    def _cut_row(self, row: Row, room: int) -> Row:
        if "text" in row:  # data.max_completion_tokens cuts an end, and leaves out the EOS
            return {**row, "text": self._cut_text(row["text"], room - 1)} if self.keeps_end else row
        if "completion" not in row:
            return {**row, "prompt": self._cut_text(row["prompt"], room)}
        room -= 1  # for the EOS
        kept, other = ("completion", "prompt") if self.keeps_end else ("prompt", "completion")
        first = self._cut_text(row[kept], room - 1)
        return {
            **row,
            kept: first,
            other: self._cut_text(row[other], room - len(self._encode(first))),
        }

    def _cut_text(self, text: str, room: int) -> str:
        """Cut the text to `room` tokens, checking that it still fits when it is encoded again."""
        ids = self._encode(text)
        if len(ids) <= room:
            return text
        for size in range(max(room, 1), 0, -1):
            text = self.tokenizer.decode(ids[-size:] if self.keeps_end else ids[:size])
            if len(self._encode(text)) <= room:
                break
        return text

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
