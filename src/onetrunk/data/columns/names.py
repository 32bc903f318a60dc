"""The standard columns, looking columns up in a row, and reading their values as text."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any, Literal, get_args
from unicodedata import normalize

from onetrunk.core.errors import UsageError, suggest

# The same as in onetrunk.core.types, which imports torch.
Row = dict[str, Any]
Messages = list[dict[str, Any]]

Purpose = Literal["prompts", "demonstrations", "pairs", "rewarded", "labelled", "episodes"]
_Textual = Literal["prompt", "completion", "references", "chosen", "rejected", "messages", "text"]
Standard = Literal[_Textual, "reward", "label"]
# The column that rates a single text. Rows that are read for these purposes may also be pairs.
RATINGS: dict[Purpose, Standard] = {"rewarded": "reward", "labelled": "label"}
STANDARD_COLUMNS: tuple[str, ...] = get_args(_Textual)  # those that hold text
REPLIES = ("completion", "chosen", "rejected")
SOURCE_COLUMN = "data_source"

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))
ABSENT: Any = object()


def tidy_name(name: str) -> str:
    return name.translate(_INVISIBLE).strip()


@lru_cache(maxsize=1024)
def fold_name(name: str) -> str:
    """Turn `Gold Answer` into `gold_answer`, which a function can have as an argument."""
    return "_".join(normalize("NFKC", tidy_name(name)).lower().split())


def add_folded_names(row: Row) -> None:
    for name, plain in _foldings(tuple(row)).items():
        row[plain] = row[name]


def with_folded_names(item: Any) -> Any:
    if not isinstance(item, dict) or not (foldings := _foldings(tuple(item))):
        return item
    return {foldings.get(name, name): value for name, value in item.items()}


def written_names(row: Row) -> list[str]:
    """List a row's columns without those that `add_folded_names` may have added."""
    added = {fold_name(name) for name in row if isinstance(name, str) and fold_name(name) != name}
    return [name for name in row if name not in added]


@lru_cache(maxsize=256)
def _foldings(names: tuple[Any, ...]) -> dict[str, str]:
    """Map names to their folded forms, except those that fold alike, such as `a` and `A`."""
    plain = {name: fold_name(name) for name in names if isinstance(name, str)}
    counts = Counter(plain.values())
    return {name: new for name, new in plain.items() if new != name and counts[new] == 1}


def look_up(value: Any, path: str) -> Any:
    """Return the value at a dotted path, or ABSENT. A name with a dot in it comes first."""
    if value is None:
        return None
    if isinstance(value, Mapping) and (name := _find_spelling(value, path)) is not None:
        return value[name]
    step, dot, rest = path.partition(".")
    if isinstance(value, Mapping) and (name := _find_spelling(value, step)) is not None:
        inner = value[name]
    elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
        inner = value[int(step)]
    else:
        return ABSENT
    return look_up(inner, rest) if dot else inner


def _find_spelling(names: Container[str], name: str) -> str | None:
    if name in names:
        return name
    return fold_name(name) if fold_name(name) in names else None


def as_list(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def first_present(item: Row, standard: str, candidates: str | list[str]) -> Any:
    """Return the first candidate column that is not null, as Arrow makes missing ones."""
    paths = as_list(candidates)
    present = [value for path in paths if (value := look_up(item, path)) is not ABSENT]
    if not present and standard in paths[1:]:
        return ABSENT  # "or else as usual", so whatever stands in for the column still can
    if not present:
        raise missing_column(item, standard, paths)
    value = next((value for value in present if value is not None), None)
    if value is None and standard != "references":
        raise null_column(" or ".join(map(repr, paths)))
    return value


def missing_column(item: Row, standard: str, sought: Iterable[str] = ()) -> UsageError:
    paths = list(sought) or [standard]
    names = column_paths(item)
    in_other_case = [name for name in names if name.lower() == paths[0].lower()]
    hint = f"Did you mean {in_other_case[0]!r}?" if in_other_case else suggest(paths[0], names)
    whose = f"{standard}'s" if standard in ("prompt", "completion") else standard
    return UsageError(
        f"no column {' or '.join(map(repr, paths))}. Name the {whose} column in "
        f"data.columns.{standard}. The columns are: {', '.join(names) or 'none'}."
        + (f" {hint}" if hint.startswith("Did") else "")
    )


def null_column(quoted_name: str) -> UsageError:
    return UsageError(f"the column {quoted_name} is null here. Fill it in or remove the row.")


def column_paths(item: Row) -> list[str]:
    paths = []
    for name in written_names(item):
        value = item[name]
        is_nested = isinstance(value, Mapping) and value
        paths += [f"{name}.{inner}" for inner in value] if is_nested else [str(name)]
    return paths


def as_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    is_number = isinstance(value, Real | Decimal) and not isinstance(value, bool)
    if is_number and (isinstance(value, int) or math.isfinite(value)):  # NaN is pandas' null
        return str(value)
    raise UsageError(f"{name!r} should be text or a number; found {value!r:.80}.")


def as_texts(name: str, value: Any) -> list[str]:
    return [as_text(name, one) for one in (value if isinstance(value, list | tuple) else [value])]


def strip_markers(text: str, markers: list[str]) -> str:
    """Remove markers from both ends, and whitespace only where it is beside a marker."""
    while True:
        before = len(text)
        for marker in map(str.strip, markers):
            if text.lstrip().startswith(marker):
                text = text.lstrip().removeprefix(marker).lstrip()
            if text.rstrip().endswith(marker):
                text = text.rstrip().removesuffix(marker).rstrip()
        if len(text) == before:
            return text
