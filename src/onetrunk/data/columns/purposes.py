"""What each kind of training needs of a row, and which columns may stand in for that."""

import re
from collections.abc import Container
from contextlib import suppress
from typing import Literal
from unicodedata import normalize

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.messages import turns_column
from onetrunk.data.columns.names import (
    RATINGS,
    REPLIES,
    Purpose,
    Row,
    as_text,
    missing_column,
    null_column,
)

_LARGEST_REWARD = 1e38
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_GROUPED = re.compile(r"[-+]?\d{1,3}(,\d{3})+\.\d+")


def complete_for(purpose: Purpose, row: Row, original: Row, named: Container[str]) -> None:
    """Fill in the columns that the purpose needs from their stand-ins, or refuse the row.

    `row` has no nulls. `original` is the row as given, which tells a null column from a missing
    one. `named` holds the standard columns that the config names.
    """
    if rating := RATINGS.get(purpose):
        purpose = "pairs" if is_pair(row, rating) else "demonstrations"
        if purpose == "demonstrations":
            _require(row, original, rating)
            row[rating] = (_as_reward if rating == "reward" else _as_label)(row[rating])
        elif rating in named and rating in row:
            raise UsageError(
                f"data.columns.{rating} does not apply to a pair, whose sides rate themselves. To "
                "rate one text, name it in data.columns.completion."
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
    elif purpose == "episodes":  # an environment may give the prompt
        _require(row, original, *_nulls(original, "prompt"))
    elif "prompt" not in row and "prompt" not in original and "text" in original:
        _require(row, original, "text")
        row["prompt"] = row["text"] = as_text("text", row["text"])
    else:
        _require(row, original, "prompt")
    if "prompt" in row:
        _require(row, original, *_nulls(original, *REPLIES))


def demonstration_kind(row: Row) -> Literal["messages", "completion", "text"]:
    """Name the column to learn from, in a row that was read for "demonstrations"."""
    if "messages" in row:
        return "messages"
    return "completion" if "prompt" in row and "completion" in row else "text"


def is_labelled_bad(row: Row) -> bool:
    """Tell whether a row is an example of what not to write, as in unpaired preference data."""
    label = row.get("label")
    is_false = label is False or (isinstance(label, str) and label.lower() == "false")
    return is_false and str(row.get("completion")).strip().lower() != "false"


def is_pair(row: Row, rating: str = "reward") -> bool:
    """Tell a preference pair from a single text with its own rating."""
    is_rated = row.get(rating) is not None and ("completion" in row or "text" in row)
    return ("chosen" in row or "rejected" in row) and not is_rated


def rewards_of(row: Row) -> list[float]:
    """Return the reward of each text in a row that was read for "rewarded"."""
    return [1.0, -1.0] if is_pair(row) else [row["reward"]]


def labels_of(row: Row) -> list[bool]:
    """Tell whether each text is good, in a row that was read for "labelled"."""
    return [True, False] if is_pair(row, "label") else [row["label"]]


def is_marked_false(row: Row) -> bool:
    """Tell whether KTO would take a row for a bad one, whatever it was read for."""
    return not is_pair(row, "label") and _read_label(row.get("label")) is False


def _read_label(value: object) -> bool | None:
    return _LABELS.get(str(value).strip().lower())


def _as_label(value: object) -> bool:
    if (label := _read_label(value)) is None:
        raise UsageError(f"'label' should be true or false, or 1 or 0, but is {value!r:.60}.")
    return label


def _as_reward(value: object) -> float:
    written = value
    if isinstance(value, str):  # with the minus sign and the thousands that spreadsheets show
        text = normalize("NFKC", value).replace("\u2212", "-").strip()
        written = text.replace(",", "") if _GROUPED.fullmatch(text) else text
    with suppress(TypeError, ValueError, OverflowError):
        if abs(number := float(written)) < _LARGEST_REWARD:  # type: ignore[arg-type]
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
