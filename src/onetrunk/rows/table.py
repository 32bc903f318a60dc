"""Checked rows, and what their standard columns mean."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from onetrunk.errors import UsageError, suggest
from onetrunk.rows.columns import ABSENT, as_texts, column_paths, look_up
from onetrunk.rows.record import Row
from onetrunk.rows.shapes import Normaliser
from onetrunk.rows.stores import Store


class Rows(Sequence[Row]):
    """A view of a store. Rows are normalised on access, so a large set is never held twice."""

    def __init__(
        self,
        key: str,
        store: Store,
        normalise: Normaliser,
        indices: Sequence[int] | None = None,
    ) -> None:
        self.key = key
        self._store = store
        self._normalise = normalise
        self._indices = range(len(store)) if indices is None else indices
        self._layouts: set[frozenset[str]] | None = None  # each distinct set of columns

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> "Rows": ...

    def __getitem__(self, index: int | slice) -> "Row | Rows":
        if isinstance(index, slice):
            return self.select(range(len(self))[index])
        return next(self._read([self._indices[index]]))

    def __iter__(self) -> Iterator[Row]:
        return self._read(self._indices)

    def place(self, index: int) -> str:
        """Where a message about this row should send the user."""
        return self._store.place(self._indices[index])

    def select(self, indices: Iterable[int], key: str | None = None) -> "Rows":
        chosen = [self._indices[operator.index(index)] for index in indices]
        rows = Rows(key or self.key, self._store, self._normalise, chosen)
        if chosen and self._layouts is not None and len(self._layouts) == 1:
            rows._layouts = self._layouts  # saves a pass over the data
        return rows

    @property
    def columns(self) -> set[str]:
        """Those that any row has."""
        if self._layouts is None:
            self.check()
        return {name for layout in self._layouts or () for name in layout}

    @property
    def prompts_are_inferred(self) -> bool:
        return self._normalise.infers_prompt(next(iter(self._store.read(self._indices[:1]))))

    def check(self) -> None:
        """Reads every row, so that a broken one is found before any work is done."""
        self._layouts = {frozenset(row) for row in self}

    def _read(self, indices: Sequence[int]) -> Iterator[Row]:
        for index, item in zip(indices, self._store.read(indices), strict=True):
            try:
                row = self._normalise(item)
            except UsageError as error:
                raise UsageError(f"{self._store.place(index)}: {error}") from error
            yield row


def references_of(row: Row, column: str | None = None) -> list[str]:
    """The texts that a response to this row is compared with."""
    if column is not None:
        value = look_up(row, column)
        if value is ABSENT:
            raise UsageError(f"no column {column!r}. {suggest(column, column_paths(row))}")
        return [] if value is None else as_texts(column, value)
    for name in ("references", "completion", "chosen"):
        if row.get(name) not in (None, []):
            return as_texts(name, row[name])
    return []
