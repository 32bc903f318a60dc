"""The rewards that RL4LMs has for single tasks, as reward functions."""

import re
from contextlib import suppress
from itertools import pairwise, takewhile

__all__ = ["common_gen_repeat_penalty", "increasing_numbers", "sentences_with_dates"]

_DATE = re.compile(r"\d{4}-\d{2}-\d{2}")


def increasing_numbers(completions: list[str], min_tokens: int = 20) -> list[float]:
    """Give the share of a text's words that are numbers, up to the first that does not rise.

    A text counts as having at least half of `min_tokens` words.
    """
    texts = [text.split() for text in completions]
    return [_count_rising(words) / max(len(words), min_tokens / 2, 1) for words in texts]


def sentences_with_dates(completions: list[str]) -> list[float]:
    """Give 1 to a text with a date such as 2020-01-31."""
    return [float(bool(_DATE.search(text))) for text in completions]


def common_gen_repeat_penalty(prompts: list[str], completions: list[str]) -> list[float]:
    """Give -1 to a text that repeats the list of concepts, or a word of the instruction."""
    rows = zip(map(str.lower, prompts), map(str.lower, completions), strict=True)
    return [
        -1.0 if concepts in text or "generate" in text or "sentence" in text else 0.0
        for concepts, text in rows
    ]


def _count_rising(words: list[str]) -> int:
    numbers = []
    for word in words:
        with suppress(ValueError):
            numbers.append(float(word))
    rises = takewhile(lambda pair: pair[0] < pair[1], pairwise(numbers))
    return len(numbers[:1]) + len(list(rises))
