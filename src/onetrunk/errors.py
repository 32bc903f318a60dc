"""Mistakes that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """A fault in the config, the data or a reward. The message names the cause and the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them."""
    choices = list(choices)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
