"""Rows that the user's own code loads or prepares.

Its random draws are seeded, so that every process, and a resumed run, gets the same rows.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.user_code import keywords_of
from onetrunk.data.columns.names import SOURCE_COLUMN, add_folded_names, column_paths
from onetrunk.data.config import LoaderConfig, is_dataset
from onetrunk.data.sources.splits import WHOLE, Splits
from onetrunk.data.sources.stores import Listed, Mapped, Spool, Store

PREPARE = "data.prepare"


def load_splits(key: str, loader: LoaderConfig, held_out: bool) -> tuple[Splits, str | None]:
    """Call a loader. Return its splits, and the one to choose unless it has done that."""
    with _seed_globals():
        function = loader.bound(key)
        named, _ = keywords_of(function)
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name != "split":
                raise UsageError(f"{key}.args: {loader.default_name} needs {name!r}.")
        if "split" not in named or "split" in getattr(function, "keywords", ()):
            return _as_splits(key, function()), loader.split
        split = loader.split or ("validation" if held_out else "train")
        return _as_splits(key, function(split=split)), None


def _seed_globals() -> AbstractContextManager[None]:
    # Imported here, so that other rows are read without torch.
    from onetrunk.core.ops.randomness import Stream, seeded_globals

    return seeded_globals(0, Stream.USER_ROWS)


def _as_splits(key: str, returned: Any) -> Splits:
    if not isinstance(returned, Mapping):
        return {WHOLE: _opener(key, returned)}
    return {str(name): _opener(f"{key}, split {name}", rows) for name, rows in returned.items()}


def _opener(origin: str, rows: Any) -> Callable[[], Store]:
    if is_dataset(rows):
        return partial(Mapped, origin, rows)
    if hasattr(rows, "columns") and hasattr(rows, "to_dict"):  # it would yield its column names
        rows = rows.to_dict("records")
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes):
        raise UsageError(
            f"{origin}: the function returned {rows!r:.60}. It should return rows, a Dataset, or "
            "a dict of those by split."
        )
    return partial(Listed, origin, list(rows))


class PreparedRows(Spool):
    """The rows that `data.prepare` makes, any number from each row of a source."""

    def __init__(self, source: Store, function: Callable[[Any], Any], label: str | None) -> None:
        self._source, self._function = source, function
        self._labelled = {} if label is None else {SOURCE_COLUMN: label}
        self.pads_with_nulls, self.is_table = source.pads_with_nulls, source.is_table
        with _seed_globals():
            super().__init__(PREPARE, self._prepare_all())

    def place(self, index: int) -> str:
        return f"{self._source.place(self.numbers[index])}, after {PREPARE}"

    def _prepare_all(self) -> Iterator[tuple[int, Any]]:
        for index, item in enumerate(self._source):
            if isinstance(item, Mapping):
                add_folded_names(item := {**self._labelled, **item})
            for row in self._prepare(item, partial(self._source.place, index)):
                yield index, dict(row) if isinstance(row, Mapping) else row

    def _prepare(self, item: Any, place: Callable[[], str]) -> list[Any]:
        try:
            made = self._function(item)
            if isinstance(made, Mapping | str | None):
                return [] if made is None else [made]
            if isinstance(made, list | tuple | Iterator):
                return list(made)
            raise UsageError(f"it should return a row, a list of rows or None, not {made!r:.60}.")
        except UsageError as error:
            raise UsageError(f"{place()}: {PREPARE}: {error}") from error
        except KeyError as error:
            columns = ", ".join(column_paths(item)) if isinstance(item, dict) else "none"
            raise UsageError(
                f"{place()}: {PREPARE} failed on the key {error}. The columns are: {columns}."
            ) from error
        except Exception as error:
            error.add_note(f"{PREPARE} was given {place()}.")
            raise
