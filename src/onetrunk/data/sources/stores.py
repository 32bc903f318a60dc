"""Stores of items as their source has them, each with its file and line for messages."""

import marshal
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from tempfile import SpooledTemporaryFile, gettempdir
from types import ModuleType
from typing import Any, Protocol

from onetrunk.core.errors import UsageError
from onetrunk.data.sources.limits import ROW

_BATCH = 512  # rows
_IN_MEMORY = 2**22  # bytes
_BLOCK = 2**16


class Store(Protocol):
    @property
    def pads_with_nulls(self) -> bool:
        """Whether a mapping has the keys of other rows' too, as null, which is Arrow's way."""

    def __len__(self) -> int: ...

    def place(self, index: int) -> str: ...

    def read(self, indices: Sequence[int]) -> Iterator[Any]: ...


@dataclass(frozen=True)
class Listed:
    origin: str
    items: Sequence[Any]
    pads_with_nulls = False

    def __len__(self) -> int:
        return len(self.items)

    def place(self, index: int) -> str:
        return f"{self.origin}, row {index + 1}"

    def read(self, indices: Sequence[int]) -> Iterator[Any]:
        return (self.items[index] for index in indices)


class Mapped:
    """A `datasets.Dataset`, which stays on disk."""

    pads_with_nulls = True

    def __init__(self, origin: str, dataset: Any) -> None:
        self._origin = origin
        # A format such as torch changes the types of values. A transform makes the rows.
        keeps_format = dataset.format["type"] in (None, "custom")
        self._dataset = dataset if keeps_format else dataset.with_format(None)

    def __len__(self) -> int:
        return len(self._dataset)

    def place(self, index: int) -> str:
        return f"{self._origin}, row {index + 1}"

    def read(self, indices: Sequence[int]) -> Iterator[Any]:
        for start in range(0, len(indices), _BATCH):
            wanted = indices[start : start + _BATCH]
            low, high = min(wanted), max(wanted) + 1
            offsets: Sequence[int]
            if high - low <= 2 * len(wanted):  # a slice with gaps is quicker than a gather
                batch, offsets = self._decode(slice(low, high)), [at - low for at in wanted]
            else:
                batch, offsets = self._decode(list(wanted)), range(len(wanted))
            for offset in offsets:
                yield {name: values[offset] for name, values in batch.items()}

    def _decode(self, rows: slice | list[int]) -> Any:
        try:
            return self._dataset[rows]
        except (ImportError, OSError, ValueError) as error:  # such as a column of images
            raise UsageError(f"{self._origin}: cannot decode its rows. {error}") from error


def concat_stores(parts: Sequence[tuple[Store, range]]) -> Store:
    """Join stretches of other stores, one after another."""
    is_one_whole = len(parts) == 1 and len(parts[0][0]) == len(parts[0][1])
    return parts[0][0] if is_one_whole else _Joined(parts)


class _Joined:
    def __init__(self, parts: Sequence[tuple[Store, range]]) -> None:
        self._parts = parts
        self.pads_with_nulls = any(store.pads_with_nulls for store, _ in parts)
        self._starts = [0, *accumulate(len(stretch) for _, stretch in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def place(self, index: int) -> str:
        part = self._part_of(index)
        store, stretch = self._parts[part]
        return store.place(stretch[index - self._starts[part]])

    def read(self, indices: Sequence[int]) -> Iterator[Any]:
        for part, run in groupby(indices, self._part_of):
            store, stretch = self._parts[part]
            start = self._starts[part]
            yield from store.read(array("q", (stretch[index - start] for index in run)))

    def _part_of(self, index: int) -> int:
        return bisect_right(self._starts, index) - 1


class Spool:
    """Parsed items in a temporary file. It is a copy, so editing the source cannot change a run."""

    pads_with_nulls = False

    def __init__(
        self,
        origin: str,
        items: Iterable[tuple[int, Any]],
        unit: str = "line",
        codec: ModuleType = marshal,  # the quickest, for the types that JSON has
    ) -> None:
        """Store the items, each given with the number of the line or row at which it starts."""
        self._origin, self._unit, self._codec = origin, unit, codec
        self._numbers, self._edges = array("q"), array("q", [0])
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (it lives as long as the rows)
        weakref.finalize(self, self._file.close)
        block, size = bytearray(), 0
        for number, item in items:
            self._numbers.append(number)
            try:
                block += codec.dumps(item)
            except ValueError as error:
                raise UsageError(f"{self.place(-1)}: {ROW.too_deep}") from error
            self._edges.append(size + len(block))
            if len(block) >= _BLOCK:
                size += self._write(block)
                block.clear()
        self._write(block)

    def __len__(self) -> int:
        return len(self._numbers)

    def place(self, index: int) -> str:
        return f"{self._origin}, {self._unit} {self._numbers[index]}"

    def read(self, indices: Sequence[int]) -> Iterator[Any]:
        edges, block, low, high = self._edges, b"", 0, 0
        for index in indices:
            start, end = edges[index], edges[index + 1]
            if start < low or end > high:
                self._file.seek(start)
                block = self._file.read(max(end - start, _BLOCK))
                low, high = start, start + len(block)
            yield self._codec.loads(block[start - low : end - low])

    def _write(self, block: bytearray) -> int:
        try:
            self._file.write(block)
            self._file.flush()
        except OSError as error:
            raise UsageError(
                f"{self._origin}: cannot keep its rows in {gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            ) from error
        return len(block)
