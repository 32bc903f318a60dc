"""Rows that the user's own code loads or prepares.

Its random draws are seeded, so that every process, and a resumed run, gets the same rows.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.user_code import Call, keywords_of
from onetrunk.data.columns.names import add_folded_names, column_paths
from onetrunk.data.config import LoaderConfig, is_dataset
from onetrunk.data.sources.datasets import splits_of
from onetrunk.data.sources.splits import Splits
from onetrunk.data.sources.spool import Spool
from onetrunk.data.sources.stores import Listed, Store

_PREPARE = "data.prepare"


def load_splits(key: str, loader: LoaderConfig, held_out: bool) -> tuple[Splits, str | None]:
    """Also the split that is still to be chosen, unless the function has done that."""
    with _seeded():
        function = loader.bound(key)
        named, _ = keywords_of(function)
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name != "split":
                raise UsageError(f"{key}.args: {loader.default_name} needs {name!r}.")
        if "split" not in named or "split" in getattr(function, "keywords", ()):
            return _splits(key, function()), loader.split
        split = loader.split or ("validation" if held_out else "train")
        return _splits(key, function(split=split)), None


def _seeded() -> AbstractContextManager[None]:
    from onetrunk.core.ops.randomness import Stream, seeded_globals

    return seeded_globals(0, Stream.USER_ROWS)


def _splits(key: str, returned: Any) -> Splits:
    if not isinstance(returned, Mapping):
        return {"train": _opener(key, returned)}
    return {str(name): _opener(f"{key}, split {name}", rows) for name, rows in returned.items()}


def _opener(origin: str, rows: Any) -> Callable[[], Store]:
    if is_dataset(rows):
        return splits_of(origin, rows)["train"]
    if hasattr(rows, "columns") and hasattr(rows, "to_dict"):  # it would yield its column names
        rows = rows.to_dict("records")
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes):
        raise UsageError(
            f"{origin}: the function returned {rows!r:.60}. It should return rows, a Dataset, or "
            "a dict of those by split."
        )
    return partial(Listed, origin, list(rows))


class Preparation:
    """`data.prepare`, which makes any number of rows of each one in a source."""

    def __init__(self, call: Call) -> None:
        self._function = call.bound(_PREPARE)

    def __call__(self, store: Store) -> Store:
        with _seeded():
            return _Prepared(store, Spool(_PREPARE, self._numbered(store), codec=pickle))

    def _numbered(self, store: Store) -> Iterator[tuple[int, Any]]:
        for index, item in enumerate(store.read(range(len(store)))):
            if isinstance(item, Mapping):
                add_folded_names(item := dict(item))
            made = self._made_of(item, partial(store.place, index))
            for row in [] if made is None else [made] if isinstance(made, Mapping | str) else made:
                yield index, dict(row) if isinstance(row, Mapping) else row

    def _made_of(self, item: Any, place: Callable[[], str]) -> Any:
        try:
            made = self._function(item)
            if isinstance(made, Mapping | str | None):
                return made
            if isinstance(made, list | tuple | Iterator):
                return list(made)
            raise UsageError(f"it should return a row, a list of rows or None, not {made!r:.60}.")
        except UsageError as error:
            raise UsageError(f"{place()}: {_PREPARE}: {error}") from error
        except KeyError as error:
            columns = ", ".join(column_paths(item)) if isinstance(item, dict) else "none"
            raise UsageError(
                f"{place()}: {_PREPARE} failed on the key {error}. The columns are: {columns}."
            ) from error
        except Exception as error:
            error.add_note(f"{_PREPARE} was given {place()}.")
            raise


class _Prepared:
    def __init__(self, source: Store, rows: Spool) -> None:
        self._source, self._rows = source, rows

    def __len__(self) -> int:
        return len(self._rows)

    def place(self, index: int) -> str:
        return f"{self._source.place(self._rows.number(index))}, after {_PREPARE}"

    def read(self, indices: Sequence[int]) -> Iterator[Any]:
        return self._rows.read(indices)
