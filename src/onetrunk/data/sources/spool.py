"""What was parsed from a text file, kept in a temporary file and not as Python objects.

It is a copy, so a file that is edited during a run does not change the run.
"""

import marshal
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from tempfile import SpooledTemporaryFile, gettempdir
from types import ModuleType
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.data.sources.limits import ROW

_IN_MEMORY = 2**22  # bytes
_BLOCK = 2**16


class Spool:
    def __init__(
        self,
        origin: str,
        items: Iterable[tuple[int, Any]],
        unit: str = "line",
        codec: ModuleType = marshal,  # the quickest, for the types that JSON has
    ) -> None:
        """Each item comes with the number of the line, or the row, at which it starts."""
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

    def number(self, index: int) -> int:
        return self._numbers[index]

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
