"""Choosing among a source's splits, and slicing them as `datasets` does."""

import re
from collections.abc import Callable, Iterable

from onetrunk.core.errors import UsageError, suggest
from onetrunk.data.sources.rules import Rules
from onetrunk.data.sources.stores import Joined, Store

Splits = dict[str, Callable[[], Store]]  # a split is read only if it is used
WHOLE = ""  # the name of the rows of a source that has no splits

_VALIDATION = ("validation", "valid", "val", "dev")
_TEST = ("test", "eval")
HELD_OUT_SPLITS = (*_VALIDATION, *_TEST)
USUAL_SPLITS = ("train", *HELD_OUT_SPLITS)
_TERM = re.compile(r"([^\[\]]+?)(?:\[ *(-?\d+%?)? *: *(-?\d+%?)? *\])?")

Term = tuple[str, str | None, str | None]  # a split, and the bounds of its slice as written


def choose_terms(splits: Splits, asked: str | None, held_out: bool, rules: Rules) -> list[Term]:
    key = rules.key
    if asked is not None:
        return [_parse_term(key, splits, term.strip()) for term in asked.split("+")]
    wanted = HELD_OUT_SPLITS if held_out else ("train",)
    if (name := _find(splits, wanted)) is None:
        remedy = f"Name one, as in {key}: {{name: ..., split: ...}}."
        if len(splits) != 1:
            listed = ", ".join(splits) or "none"
            raise UsageError(f"{key}: cannot tell which split to use among {listed}. {remedy}")
        (name,) = splits
        if splits_named_in(name):
            rules.refuse(f"{key}: there is no {wanted[0]} split, only {name!r}. {remedy}")
    return [(name, None, None)]


def splits_named_in(name: str) -> set[str]:
    return set(_words(name)).intersection(USUAL_SPLITS)


def spare_validation(splits: Splits, used: list[Term]) -> str | None:
    """Name the validation split, unless it is trained on."""
    taken = {name for name, _, _ in used}
    spare = [name for name in splits if name not in taken and "test" not in _words(name)]
    return _find(spare, _VALIDATION)


def open_terms(splits: Splits, terms: list[Term]) -> Store:
    parts = []
    for name, start, stop in terms:
        store = splits[name]()
        size = len(store)
        parts.append((store, range(size)[_bound(start, size) : _bound(stop, size)]))
    return Joined(parts)


def _parse_term(key: str, splits: Splits, term: str) -> Term:
    if not (match := _TERM.fullmatch(term)):
        raise UsageError(
            f"{key}.split: cannot read {term!r}. Write it like train, train[:1000] or train[10%:]."
        )
    if WHOLE in splits and match[1] == "train":
        return WHOLE, match[2], match[3]
    name = match[1] if match[1] in splits else _find(splits, [match[1]])
    if name is None:
        hint = suggest(match[1], [name or "train" for name in splits])
        raise UsageError(f"{key}.split: no split {match[1]!r}. {hint}")
    return name, match[2], match[3]


def _bound(text: str | None, size: int) -> int | None:
    if text is None:
        return None
    if not text.endswith("%"):
        return int(text)
    count = round(int(text[:-1]) * size / 100)
    return max(size + count, 0) if text.startswith("-") else count


def _find(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """Find the first wanted split, by its name or as a word in just one, as in `imdb_train`."""
    for word in wanted:
        found = [name for name in names if name.lower() == word]
        found = found or [name for name in names if word in _words(name)]
        if len(found) == 1:
            return found[0]
    return None


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())
