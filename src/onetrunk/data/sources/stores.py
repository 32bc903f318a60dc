"""Stores of items as their source has them, each with its file and line for messages."""

import pickle
import weakref
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any, Self

from onetrunk.core.errors import UsageError
from onetrunk.data.sources.limits import ROW

_BATCH = 512  # rows
_IN_MEMORY = 2**22  # bytes
_BLOCK = 2**16


class Store(ABC):
    origin: str
    pads_with_nulls = False  # a mapping has the keys of other rows too, as null, as in Arrow
    is_table = False  # every value is text, even one that was a list

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Iterator[Any]: ...

    def __iter__(self) -> Iterator[Any]:
        return self.read(range(len(self)))

    def place(self, index: int) -> str:
        return f"{self.origin}, row {index + 1}"


class Listed(Store):
    def __init__(self, origin: str, items: Sequence[Any]) -> None:
        self.origin, self._items = origin, items

    def __len__(self) -> int:
        return len(self._items)

    def read(self, indices: Sequence[int]) -> Iterator[Any]:
        return map(self._items.__getitem__, indices)


class Mapped(Store):
    """A `datasets.Dataset`, which stays on disk."""

    pads_with_nulls = True

    def __init__(self, origin: str, dataset: Any) -> None:
        self.origin = origin
        # A format such as torch changes the types of values. A transform makes the rows.
        keeps_format = dataset.format["type"] in (None, "custom")
        self._dataset = dataset if keeps_format else dataset.with_format(None)

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, indices: Sequence[int]) -> Iterator[Any]:
        for start in range(0, len(indices), _BATCH):
            wanted = indices[start : start + _BATCH]
            low, high = min(wanted), max(wanted) + 1
            is_dense = high - low <= 2 * len(wanted)  # a slice with gaps is quicker than a gather
            try:
                batch = self._dataset[slice(low, high) if is_dense else list(wanted)]
            except (ImportError, OSError, ValueError) as error:  # such as a column of images
                raise UsageError(f"{self.origin}: cannot decode its rows. {error}") from error
            for offset in [at - low for at in wanted] if is_dense else range(len(wanted)):
                yield {name: values[offset] for name, values in batch.items()}


class Joined(Store):
    """Chosen items of other stores, one store after another."""

    def __init__(self, parts: Sequence[tuple[Store, Sequence[int]]]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(len(chosen) for _, chosen in parts)]
        self.pads_with_nulls = any(store.pads_with_nulls for store, _ in parts)
        self.is_table = any(store.is_table for store, _ in parts)

    @classmethod
    def of(cls, stores: Iterable[Store]) -> Self:
        return cls([(store, range(len(store))) for store in stores])

    def __len__(self) -> int:
        return self._starts[-1]

    def part_of(self, index: int) -> int:
        return bisect_right(self._starts, index) - 1

    def place(self, index: int) -> str:
        store, chosen = self._parts[part := self.part_of(index)]
        return store.place(chosen[index - self._starts[part]])

    def read(self, indices: Sequence[int]) -> Iterator[Any]:
        if len(self._parts) == 1 and self._parts[0][1] == range(len(self)):
            return self._parts[0][0].read(indices)
        return self._read_runs(indices)

    def _read_runs(self, indices: Sequence[int]) -> Iterator[Any]:
        for part, run in groupby(indices, self.part_of):
            (store, chosen), start = self._parts[part], self._starts[part]
            yield from store.read(array("q", (chosen[index - start] for index in run)))


class Spool(Store):
    """Parsed items in a temporary file. It is a copy, so editing the source cannot change a run."""

    def __init__(self, origin: str, items: Iterable[tuple[int, Any]], unit: str = "line") -> None:
        """Store the items, each given with the number of the line or row at which it starts."""
        self.origin, self._unit = origin, unit
        self.numbers, self._edges = array("q"), array("q", [0])
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (it lives as long as the rows)
        weakref.finalize(self, self._file.close)
        block = bytearray()
        for number, item in items:
            self.numbers.append(number)
            try:
                block += (packed := pickle.dumps(item))
            except RecursionError as error:
                raise UsageError(f"{self.place(-1)}: {ROW.too_deep}") from error
            self._edges.append(self._edges[-1] + len(packed))
            if len(block) >= _BLOCK:
                self._write(block)
        self._write(block)

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, index: int) -> str:
        return f"{self.origin}, {self._unit} {self.numbers[index]}"

    def read(self, indices: Sequence[int]) -> Iterator[Any]:
        edges, block, low, high = self._edges, b"", 0, 0
        ahead = _BLOCK if len(indices) > 1 else 0
        for index in indices:
            start, end = edges[index], edges[index + 1]
            if start < low or end > high:
                self._file.seek(start)
                block = self._file.read(max(end - start, ahead))
                low, high = start, start + len(block)
            yield pickle.loads(block[start - low : end - low])

    def _write(self, block: bytearray) -> None:
        try:
            self._file.write(block)
            self._file.flush()
        except OSError as error:
            raise UsageError(
                f"{self.origin}: cannot keep its rows in {gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            ) from error
        block.clear()
