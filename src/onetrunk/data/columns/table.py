"""Checked rows, and what their standard columns mean."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import islice
from operator import is_
from typing import Any, Literal, NamedTuple, overload

from onetrunk.core.errors import UsageError, suggest
from onetrunk.data.columns.names import (
    ABSENT,
    Purpose,
    Row,
    as_texts,
    column_paths,
    look_up,
    with_folded_names,
)
from onetrunk.data.columns.purposes import demonstration_kind
from onetrunk.data.columns.standardise import Normaliser
from onetrunk.data.sources.limits import ROW
from onetrunk.data.sources.stores import Joined

PromptKind = Literal["text", "chat", "none"]  # a whole text has none


class Layout(NamedTuple):
    """A row's columns and form, noted when it is checked so that no later pass is needed."""

    columns: tuple[str, ...]
    prompt: PromptKind
    sides_open_with_space: tuple[bool, ...]  # of a pair's, for those that are not empty


class Rows(Sequence[Row]):
    """A view of a store. Rows are normalised on access, so a large set is never held twice."""

    def __init__(self, key: str, store: Joined, normalisers: Sequence[Normaliser]) -> None:
        """Take a normaliser for each part of the store."""
        self.key = key
        self.purpose = normalisers[0].purpose
        self._store = store
        self._normalisers = normalisers
        self._indices: Sequence[int] = range(len(store))
        self._layouts: list[Layout] = []  # of each row, once checked; equal ones are one object
        self._is_standard = False  # whether the check found that normalising changes no row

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

    def as_given(self) -> Iterator[Any]:
        """Yield the items as their source has them, with folded names and any source label."""
        items = map(with_folded_names, self._store.read(self._indices))
        first = self._normalisers[0]
        if first.label is None or not first.keeps_whole_messages:
            return items
        return zip((self._normalisers[part].label for part in self.parts()), items, strict=True)

    def parts(self) -> Iterator[int]:
        """Yield the number of the source, or of the file of a glob, that each row came from."""
        return map(self._store.part_of, self._indices)

    def place(self, index: int) -> str:
        """Name the file and line of a row, for messages."""
        return self._store.place(self._indices[index])

    def select(self, indices: Iterable[int], key: str | None = None) -> "Rows":
        wanted = array("q", indices)
        rows = copy(self)
        rows.key = key or self.key
        rows._indices = array("q", map(self._indices.__getitem__, wanted))
        if self._layouts:
            rows._layouts = list(map(self._layouts.__getitem__, wanted))
        return rows

    @property
    def layouts(self) -> set[Layout]:
        if not self._layouts:
            self.check()
        return set(self._layouts)

    @property
    def columns(self) -> set[str]:
        """The columns that any row has."""
        return {name for layout in self.layouts for name in layout.columns}

    @property
    def prompt_kinds(self) -> set[PromptKind]:
        return {layout.prompt for layout in self.layouts}

    @property
    def prompts_are_inferred(self) -> bool:
        """Whether the text prompts are what pairs happen to share. The sources have to agree."""
        inferring, firsts = self.find_inferring_parts(), self._find_first_rows()
        for part, at in firsts.items():
            if inferring and part not in inferring and isinstance(self[at].get("prompt"), str):
                raise UsageError(
                    f"{self.key}: {self.place(at)} has a prompt to send as a user's message, and "
                    f"{self.place(firsts[min(inferring)])} is a pair of whole texts. Give those a "
                    "prompt, or set data.chat to true or false for all."
                )
        return bool(inferring)

    def find_inferring_parts(self) -> set[int]:
        """Find the parts whose prompts are inferred, as the first row of each shows."""
        return {
            part
            for part, at in self._find_first_rows().items()
            if self._normalisers[part].infers_prompt(next(self._store.read([self._indices[at]])))
        }

    def _find_first_rows(self) -> dict[int, int]:
        firsts: dict[int, int] = {}
        for at, part in enumerate(islice(self.parts(), None if self._normalisers[1:] else 1)):
            firsts.setdefault(part, at)
        return firsts

    def check(self) -> None:
        """Read every row, so that a broken one is found before any work is done."""
        distinct: dict[Layout, Layout] = {}
        layouts, is_standard = [], True
        for index, item in zip(self._indices, self._store.read(self._indices), strict=True):
            row = self._normalise(index, item, measured=True)
            is_standard = is_standard and _is_same(row, item)
            layout = _layout(row, self.purpose)
            layouts.append(distinct.setdefault(layout, layout))
        self._layouts, self._is_standard = layouts, is_standard

    def _read(self, indices: Sequence[int]) -> Iterator[Row]:
        items = self._store.read(indices)
        return map(dict, items) if self._is_standard else map(self._normalise, indices, items)

    def _normalise(self, index: int, item: Any, measured: bool = False) -> Row:
        try:
            if measured:
                ROW.check(item)
            return self._normalisers[self._store.part_of(index)](item)
        except UsageError as error:
            raise UsageError(f"{self._store.place(index)}: {error}") from error


def _is_same(row: Row, item: Any) -> bool:
    is_alike = isinstance(item, dict) and list(row) == list(item)
    return is_alike and all(map(is_, row.values(), item.values()))


def _layout(row: Row, purpose: Purpose) -> Layout:
    spaces = [row[side][0].isspace() for side in ("chosen", "rejected") if row.get(side)]
    kind: PromptKind = "text" if isinstance(row.get("prompt", ""), str) else "chat"
    taught = demonstration_kind(row) if purpose == "demonstrations" else None
    if "prompt" not in row or taught == "text":
        kind = "chat" if purpose == "episodes" else "none"
    return Layout(tuple(row), "chat" if taught == "messages" else kind, tuple(spaces))


def references_of(row: Row, column: str | None = None) -> list[str]:
    """Return the texts that a response to this row is compared with."""
    if column is not None:
        value = look_up(row, column)
        if value is ABSENT:
            raise UsageError(f"no column {column!r}. {suggest(column, column_paths(row))}")
        return [] if value is None else as_texts(column, value)
    for name in ("references", "completion", "chosen"):
        if row.get(name) not in (None, []):
            return as_texts(name, row[name])
    return []
