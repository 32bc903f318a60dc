"""CSV and TSV. A header names the columns, and every cell is text."""

import csv
import logging
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, islice

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import Row, tidy_name
from onetrunk.data.sources.cells import Record, is_quoted_tsv, records
from onetrunk.data.sources.decimals import CommaColumn, with_point
from onetrunk.data.sources.header import HEAD_LINES, SEPARATORS, Header, find_header
from onetrunk.data.sources.stores import Listed, Spool, Store

logger = logging.getLogger(__name__)

_NO_SEPARATOR = "\0"  # decoding refuses it


def read_table(origin: str, lines: Iterator[str], usual: str, known: Container[str]) -> Store:
    """`usual` is the separator that the file's suffix names."""
    head = list(islice(lines, HEAD_LINES))
    header = find_header(origin, head, usual, known)
    if header is None:
        if any(map(str.strip, lines)):
            raise UsageError(f"{origin}: the header should be among the first {HEAD_LINES} lines.")
        return Listed(origin, [])
    if header.titles:
        skipped = f"skipped {header.titles} lines of text"
        logger.warning(f"{origin}: {skipped} above the header on line {header.line}.")
    return _Table(
        origin, header.separator, _records(origin, header, head[header.line - 1 :], lines)
    )


def _records(origin: str, header: Header, head: list[str], rest: Iterator[str]) -> Iterator[Record]:
    lines: Iterable[str] = chain(head, rest)
    separator, start, written = header.separator, header.line, head[0]
    if separator != "\t":
        if len(header.cells) == 1 and separator == ",":
            return _lone_cells(origin, records(origin, lines, start, delimiter=_NO_SEPARATOR))
        # Only a header typed as "a, b" says that a space after a comma is not part of the cell.
        names = written.rstrip(f"{separator} \n")
        is_spaced = 0 < names.count(f"{separator} ") == names.count(separator)
        return records(origin, lines, start, delimiter=separator, skipinitialspace=is_spaced)
    is_quoted = written.startswith('"')
    if not is_quoted:
        kept = Spool(origin, enumerate(lines, start))
        lines, once, twice = (kept.read(range(len(kept))) for _ in range(3))
        is_quoted = is_quoted_tsv(origin, once, twice, start)
    quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    return records(origin, lines, start, delimiter="\t", quoting=quoting)


def _lone_cells(origin: str, found: Iterable[Record]) -> Iterator[Record]:
    """A spreadsheet that separates by semicolons puts no quotes around a comma."""
    has_warned = False
    for line, cells, written in found:
        if not has_warned and "," in cells[0] and not written[0].startswith('"'):
            has_warned = True
            logger.warning(f"{origin}, line {line}: commas are text, as the header has one column.")
        yield line, cells, written


class _Table:
    pads_with_nulls = False

    def __init__(self, origin: str, separator: str, found: Iterator[Record]) -> None:
        self._origin, self._separator = origin, separator
        self._header_line, header, _ = next(found)
        self._header = names = list(map(tidy_name, header))
        self._refuse_repeats(filter(None, names))
        # Spreadsheets save columns that were once used, with neither a name nor cells.
        self._unused = {at for at, name in enumerate(names) if not name}
        self._columns = [CommaColumn(name, has_semicolons=separator == ";") for name in names]
        self._cells = Spool(origin, self._checked(found))
        self._used = [(at, name) for at, name in enumerate(names) if at not in self._unused]
        self._refuse_repeats(name for _, name in self._used)
        if [bool(name) for _, name in self._used] == [True, False]:
            place = f"{origin}, line {self._header_line}"
            logger.warning(f"{place}: this is read as the header, though it names one column of 2.")
        self._decimals = [at for at, column in enumerate(self._columns) if column.settle(origin)]

    def __len__(self) -> int:
        return len(self._cells)

    def place(self, index: int) -> str:
        return self._cells.place(index)

    def read(self, indices: Sequence[int]) -> Iterator[Row]:
        for cells in self._cells.read(indices):
            for at in self._decimals:
                cells[at] = with_point(cells[at])
            yield {name: cells[at] for at, name in self._used}

    def _checked(self, found: Iterable[Record]) -> Iterator[tuple[int, list[str]]]:
        origin, header, empty, first_empty = self._origin, self._header, 0, 0
        for line, cells, _ in found:
            if not any(map(str.strip, cells)):
                empty, first_empty = empty + 1, first_empty or line
                continue
            if len(cells) != len(header):
                raise UsageError(
                    f"{origin}, line {line}: {len(cells)} cells, but the header on line "
                    f"{self._header_line} has {len(header)}. It should name every column, and a "
                    f"cell that holds {SEPARATORS[self._separator]} or line breaks needs double "
                    "quotes around it."
                )
            if cells[-1].strip().lower() == header[-1].lower():
                self._check_for_header(line, cells)
            if self._unused:
                self._unused -= {at for at in self._unused if cells[at].strip()}
            for column, cell in zip(self._columns, cells, strict=True):
                column.see(line, cell)
            yield line, cells
        if empty:
            logger.warning(f"{origin}: skipped {empty} empty rows, from line {first_empty} on.")

    def _check_for_header(self, line: int, cells: list[str]) -> None:
        """As files that were joined have it."""
        if [tidy_name(cell).lower() for cell in cells] != [name.lower() for name in self._header]:
            return
        place = f"{self._origin}, line {line}"
        if len(cells) > 1:
            raise UsageError(f"{place}: the header appears again. Remove it.")
        logger.warning(f"{place}: this is read as a row, though it is the same as the header.")

    def _refuse_repeats(self, names: Iterable[str]) -> None:
        place = f"{self._origin}, line {self._header_line}"
        for name in (name for name, count in Counter(names).items() if count > 1):
            if name:
                raise UsageError(f"{place}: the column {name!r} appears twice. Rename one of them.")
            raise UsageError(
                f"{place}: several columns have no name. If this line is a title, the header is "
                "found once data.columns names one of its columns."
            )
