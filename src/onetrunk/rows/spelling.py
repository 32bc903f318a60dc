"""Column names, whatever their case and their spaces."""

from collections import Counter
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from onetrunk.rows.record import Row

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))


def tidied(name: str) -> str:
    return name.translate(_INVISIBLE).strip()


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """`Gold Answer` is `gold_answer`, which a function can have as an argument."""
    return "_".join(normalize("NFKC", tidied(name)).lower().split())


def add_folded_names(row: Row) -> None:
    for name, plain in _foldings(tuple(row)).items():
        row[plain] = row[name]


def with_folded_names(item: Any) -> Any:
    if not isinstance(item, dict) or not (foldings := _foldings(tuple(item))):
        return item
    return {foldings.get(name, name): value for name, value in item.items()}


def written_names(row: Row) -> list[str]:
    """Those that `add_folded_names` cannot have added."""
    added = {folded(name) for name in row if isinstance(name, str) and folded(name) != name}
    return [name for name in row if name not in added]


@lru_cache(maxsize=256)
def _foldings(names: tuple[Any, ...]) -> dict[str, str]:
    """Columns that fold alike, such as `a` and `A`, are told apart by their exact names."""
    plain = {name: folded(name) for name in names if isinstance(name, str)}
    counts = Counter(plain.values())
    return {name: new for name, new in plain.items() if new != name and counts[new] == 1}
