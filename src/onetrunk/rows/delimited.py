"""CSV and TSV. The first line names the columns, and every cell is text."""

import csv
import logging
from collections.abc import Iterable
from typing import Any

from onetrunk.errors import UsageError
from onetrunk.rows.stores import Listed

logger = logging.getLogger(__name__)

_Records = dict[int, list[str]]  # the cells of each record, by the line on which it starts
_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_LONGEST_CELL = 2**31 - 1  # the csv module's own limit is less than a long article


def read_csv(origin: str, lines: Iterable[str]) -> Listed:
    lines = list(lines)
    header = _header_line(origin, lines, ",")
    # Only a header typed as "a, b" says that a space after a comma is not part of the cell.
    is_spaced = 0 < header.count(", ") == header.count(",") and not header.startswith('"')
    return _rows(origin, _records(origin, lines, skipinitialspace=is_spaced), ",")


def read_tsv(origin: str, lines: Iterable[str]) -> Listed:
    """Spreadsheets and pandas quote cells as in CSV. In most other files a quote is just text."""
    lines = list(lines)
    header = _header_line(origin, lines, "\t")
    if header.startswith('"'):
        return _rows(origin, _records(origin, lines, delimiter="\t"), "\t")
    literal = _records(origin, lines, delimiter="\t", quoting=csv.QUOTE_NONE)
    try:
        quoted = _records(origin, lines, delimiter="\t")
    except UsageError:
        return _rows(origin, literal, "\t")
    return _rows(origin, quoted if _is_quoted(origin, literal, quoted) else literal, "\t")


def _is_quoted(origin: str, literal: _Records, quoted: _Records) -> bool:
    if not _is_rectangular(literal):
        return True
    if not _is_rectangular(quoted):
        return False
    if swallowed := literal.keys() - quoted.keys():
        raise UsageError(
            f"{origin}, line {min(swallowed)}: this is either a row or the rest of a quoted cell "
            "from the line above. Save the file as CSV or JSON Lines, which leave no doubt."
        )
    # A writer that quotes does so for exactly the cells that hold a quote.
    return all(
        ('"' in cell) == (cell != written)
        for line, cells in quoted.items()
        for cell, written in zip(cells, literal[line], strict=True)
    )


def _is_rectangular(records: _Records) -> bool:
    return len({len(cells) for cells in records.values()}) <= 1


def _header_line(origin: str, lines: list[str], separator: str) -> str:
    number, header = next(((n, line) for n, line in enumerate(lines, 1) if line.strip()), (1, ""))
    if header.lower().startswith("sep="):
        raise UsageError(f"{origin}, line {number}: remove this 'sep=' line, which is for Excel.")
    if separator not in header:
        for other, name in _SEPARATORS.items():
            if other in header:
                raise UsageError(
                    f"{origin}, line {number}: the columns are separated by {name}. Save the file "
                    "with commas as .csv, or with tabs as .tsv."
                )
    return header


def _records(origin: str, lines: list[str], **dialect: Any) -> _Records:
    records, start = {}, 1
    reader = csv.reader(lines, strict=True, **dialect)
    usual_limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        for cells in reader:
            if len(cells) > 1 or lines[start - 1].strip():
                records[start] = cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{origin}, line {start}: a quoted cell does not end where it should ({error}). "
            'Close it with a quote, and write a quote inside it as "".'
        ) from error
    finally:
        csv.field_size_limit(usual_limit)
    return records


def _rows(origin: str, records: _Records, separator: str) -> Listed:
    filled = {line: cells for line, cells in records.items() if any(map(str.strip, cells))}
    if empty := records.keys() - filled.keys():
        logger.warning(f"{origin}: skipped {len(empty)} empty rows, from line {min(empty)} on.")
    if not filled:
        return Listed(origin, [])
    first = min(filled)
    header = filled.pop(first)
    names = [name.strip() for name in header]
    for line, cells in filled.items():
        if len(cells) != len(names):
            raise UsageError(
                f"{origin}, line {line}: {len(cells)} cells, but the header on line {first} has "
                f"{len(names)}. The first line should name every column, and a cell that holds "
                f"{_SEPARATORS[separator]} or line breaks needs double quotes around it."
            )
        if len(names) > 1 and [cells[0].removeprefix("\ufeff"), *cells[1:]] == header:
            raise UsageError(f"{origin}, line {line}: the header appears again. Remove this line.")
    # Spreadsheets save columns that were once used, with neither a name nor cells.
    used = [at for at, name in enumerate(names) if name or any(row[at] for row in filled.values())]
    _refuse_repeats(f"{origin}, line {first}", [names[at] for at in used])
    rows = [{names[at]: cells[at] for at in used} for cells in filled.values()]
    return Listed(origin, rows, list(filled))


def _refuse_repeats(place: str, names: list[str]) -> None:
    for at, name in enumerate(names):
        if name == "" and name in names[:at]:
            raise UsageError(
                f"{place}: several columns have no name. The first line should name every "
                "column, with no title above it."
            )
        if name in names[:at]:
            raise UsageError(f"{place}: the column {name!r} appears twice. Rename one of them.")
