"""Splitting rows off for evaluation."""

import logging
import re
from collections.abc import Iterator
from fractions import Fraction
from hashlib import sha256
from itertools import takewhile
from typing import Literal

from onetrunk.errors import UsageError
from onetrunk.rows.record import Row
from onetrunk.rows.table import Rows

logger = logging.getLogger(__name__)

_AUTO_SHARE = Fraction(5, 100)
_AUTO_MOST = 256


def split_off(rows: Rows, share: float | Literal["auto"]) -> tuple[Rows, Rows | None]:
    size = _size(len(rows), share)
    if size == 0:
        return rows, None
    groups = _groups(rows)
    held: set[int] = set()
    for group in groups:
        if len(held) + len(group) <= size:
            held.update(group)
    if not held and share == "auto":
        logger.warning(
            f"{rows.key}: no rows are held out, since every prompt has more than {size} rows. "
            "Set data.eval or data.held_out."
        )
        return rows, None
    smallest = min(groups, key=len)
    held = held or set(smallest)
    if len(held) == len(rows):
        raise UsageError(
            f"data.held_out: {share} leaves nothing to train on, since {rows.key} has only one "
            "prompt. Set it to 0, or name other rows in data.eval."
        )
    logger.warning(
        f"{rows.key}: split off {len(held)} of {len(rows)} rows for evaluation. "
        "Set data.eval to use others, or data.held_out to 0 to train on all."
    )
    kept = (index for index in range(len(rows)) if index not in held)
    return rows.select(kept), rows.select(sorted(held), key="data.eval")


def _size(total: int, share: float | Literal["auto"]) -> int:
    if share == "auto":
        return min(int(total * _AUTO_SHARE), _AUTO_MOST)
    exact = Fraction(str(share))  # in floats, 0.29 of 100 rounds down to 28
    return max(int(total * exact), 1) if exact else 0


def _groups(rows: Rows) -> list[list[int]]:
    """The rows of each prompt, in an order that depends on nothing but the prompts."""
    if rows.prompts_are_inferred:
        identities = _stems([_identity(row) for row in rows])
    else:
        identities = map(_identity, rows)
    groups: dict[bytes, list[int]] = {}
    for index, identity in enumerate(identities):
        digest = sha256(identity.encode(errors="surrogatepass")).digest()
        groups.setdefault(digest, []).append(index)
    return [groups[digest] for digest in sorted(groups)]


def _identity(row: Row) -> str:
    """Roles are left out, so that a prompt is the same as text and as a chat of one turn."""
    prompt = row.get("prompt")
    if isinstance(prompt, list):
        if "messages" in row:  # every reply is learned, so chats that open alike share one
            prompt = takewhile(lambda message: message["role"] != "assistant", prompt)
        return "\n\n".join(message["content"] for message in prompt)
    # Pairs that share no opening have nothing in common that could leak.
    return str(prompt or row.get("text") or row.get("chosen") or "")


def _stems(prompts: list[str]) -> Iterator[str]:
    """An inferred prompt runs on into any words with which both responses begin.

    So it is cut back to its last stop, and then to the shortest other prompt that it extends.
    """
    cut = [re.sub(r"(?<=[\n.:?!])[^\n.:?!]*\Z", "", prompt) for prompt in prompts]
    stems: dict[str, str] = {}
    stem = ""
    for prompt in sorted(set(cut)):
        stem = stems[prompt] = stem if stem and prompt.startswith(stem) else prompt
    return map(stems.__getitem__, cut)
