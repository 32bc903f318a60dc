"""Finding a table's header and its separator, from the first lines."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import fold_name

HEAD_LINES = 50

Records = Iterator[tuple[int, list[str]]]  # each row's first line, and its cells
_Rows = dict[int, list[str]]  # cells, by the line on which they start


class Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]
    titles: int  # lines of text above it


def find_header(origin: str, tables: dict[str, _Rows], known: Container[str]) -> Header | None:
    """Find the first line that names a known column, or else the first that is not empty.

    `tables` has the first lines as each separator splits them, the likeliest first.
    """
    found = [_naming(known, separator, rows) for separator, rows in tables.items()]
    is_known = any(found)
    if not is_known:
        found = [_first_filled(separator, rows) for separator, rows in tables.items()]
    header = min(filter(None, found), key=lambda h: (h.line, len(h.cells) == 1), default=None)
    if header and is_known and any(_may_be_title(header, rows, known) for rows in tables.values()):
        raise UsageError(
            f"{origin}, line {header.line}: this is either the header or a title, since "
            "the next row also names a column. Remove the title, or quote that row."
        )
    return header


def _may_be_title(header: Header, rows: _Rows, known: Container[str]) -> bool:
    below = next((row for line, row in rows.items() if line > header.line and _width(row)), [])
    to_beat = len(_named(header.cells, known)) if _width(header.cells) > 1 else 0
    return _width(below) > 1 and len(_named(below, known)) > to_beat


def _width(cells: list[str]) -> int:
    """Count up to the last cell that is filled: pandas leaves the name of its index empty."""
    return max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _first_filled(separator: str, rows: _Rows) -> Header | None:
    filled = (Header(line, separator, row, 0) for line, row in rows.items() if _width(row))
    return next(filled, None)


def _named(cells: list[str], known: Container[str]) -> set[str]:
    return {name for name in map(fold_name, cells) if name in known}


def _naming(known: Container[str], separator: str, rows: _Rows) -> Header | None:
    widths = list(map(_width, rows.values()))
    for at, (line, row) in enumerate(rows.items()):
        if (names := _named(row, known)) and _stands_apart(widths[:at], widths[at], names):
            return Header(line, separator, row, sum(map(bool, widths[:at])))
    return None


def _stands_apart(above: list[int], width: int, names: set[str]) -> bool:
    """Tell a header from a row that holds a column's name, under lines as wide as itself.

    A gap sets a header apart all the same, unless that name is `text`, which many cells hold.
    """
    filled = list(filter(None, above))
    if filled in ([], [1]) or max(filled) < width:
        return True
    return above[-1] == 0 and names != {"text"}
