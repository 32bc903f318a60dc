"""Choosing the rows to evaluate on."""

import logging
import re
from collections.abc import Iterator
from fractions import Fraction
from hashlib import sha256
from itertools import takewhile
from typing import Literal

import numpy as np

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import Row
from onetrunk.data.columns.purposes import is_marked_false
from onetrunk.data.columns.table import Rows
from onetrunk.data.sources.mixtures import spread

logger = logging.getLogger(__name__)

_AUTO_SHARE = Fraction(5, 100)
_AUTO_MOST = 256


def split_off(rows: Rows, share: float | Literal["auto"]) -> tuple[Rows, Rows | None]:
    size = _size(len(rows), share)
    if size == 0:
        return rows, None
    # The prompts, in an order that depends on nothing else.
    _, prompt_of, counts = np.unique(_hash_prompts(rows), return_inverse=True, return_counts=True)
    taken = _take_prompts(counts.tolist(), size)
    if not taken and share == "auto":
        logger.warning(
            f"{rows.key}: no rows are held out, since every prompt has more than {size} rows. "
            "Set data.eval or data.held_out."
        )
        return rows, None
    is_held = np.isin(prompt_of, taken or [counts.argmin()])
    held, kept = np.flatnonzero(is_held), np.flatnonzero(~is_held)
    if len(held) == len(rows):
        raise UsageError(
            f"data.held_out: {share} leaves nothing to train on, since {rows.key} has only one "
            "prompt. Set it to 0, or name other rows in data.eval."
        )
    logger.warning(
        f"{rows.key}: split off {len(held)} of {len(rows)} rows for evaluation. "
        "Set data.eval to use others, or data.held_out to 0 to train on all."
    )
    return rows.select(kept), rows.select(held, key="data.eval")


def _size(total: int, share: float | Literal["auto"]) -> int:
    if share == "auto":
        return min(int(total * _AUTO_SHARE), _AUTO_MOST)
    exact = Fraction(str(share))  # in floats, 0.29 of 100 rounds down to 28
    return max(int(total * exact), 1) if exact else 0


def _take_prompts(counts: list[int], room: int) -> list[int]:
    """Take the first prompts whose rows fit in `room` together."""
    taken = []
    for prompt, count in enumerate(counts):
        if count <= room:
            taken.append(prompt)
            room -= count
        if not room:
            break
    return taken


def _hash_prompts(rows: Rows) -> np.ndarray:
    identities: Iterator[str] = map(_identity, rows)
    if inferring := rows.find_inferring_parts():
        found = list(zip(rows.parts(), identities, strict=True))
        stems = _stems([text for part, text in found if part in inferring])
        identities = (next(stems) if part in inferring else text for part, text in found)
    digests = (sha256(text.encode(errors="surrogatepass")).digest() for text in identities)
    return np.fromiter((int.from_bytes(digest[:8]) for digest in digests), np.uint64, len(rows))


def _identity(row: Row) -> str:
    """Return the prompt without roles, so that it is the same as text and as a one-turn chat."""
    prompt = row.get("prompt")
    if isinstance(prompt, list):
        if "messages" in row:  # every reply is learned, so chats that open alike share one
            prompt = takewhile(lambda message: message["role"] != "assistant", prompt)
        return "\n\n".join(message["content"] for message in prompt)
    # Pairs that share no opening have nothing in common that could leak.
    return str(prompt or row.get("text") or row.get("chosen") or "")


def _stems(prompts: list[str]) -> Iterator[str]:
    """Cut each inferred prompt back to its last stop, then to the shortest one that it extends.

    An inferred prompt runs on into any words with which both responses begin.
    """
    cut = [re.sub(r"(?<=[\n.:?!])[^\n.:?!]*\Z", "", prompt) for prompt in prompts]
    stems: dict[str, str] = {}
    stem = ""
    for prompt in sorted(set(cut)):
        stem = stems[prompt] = stem if stem and prompt.startswith(stem) else prompt
    return map(stems.__getitem__, cut)


def spread_over(rows: Rows, most: int | None) -> Rows:
    """Select at most `most` rows, evenly spread, since files are often sorted."""
    if most is None or most >= len(rows):
        return rows
    return rows.select(spread(len(rows), most))


def without_bad_rows(rows: Rows) -> Rows:
    """Select those of KTO's rows whose completion can be a reference for a new response."""
    if not (good := [index for index, row in enumerate(rows) if not is_marked_false(row)]):
        raise UsageError(f"{rows.key}: responses are scored on the good rows, and there is none.")
    return rows.select(good)
