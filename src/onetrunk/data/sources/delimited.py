"""Splitting the lines of CSV and TSV into cells."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.data.sources.header import HEAD_LINES, Header, Records, find_header
from onetrunk.data.sources.limits import ROW
from onetrunk.data.sources.rules import Rules
from onetrunk.data.sources.stores import Spool, Store
from onetrunk.data.sources.tables import SEPARATORS, read_table

logger = logging.getLogger(__name__)

_EXCEL_HINT = re.compile(r'"?sep=([,;\t|])"?[,;\s]*', re.IGNORECASE)
_NO_SEPARATOR = "\0"  # decoding refuses it


def read_delimited(origin: str, lines: Iterator[str], usual: str, rules: Rules) -> Store:
    """Read a table whose suffix names the separator `usual`, though it may have another."""
    head = list(islice(lines, HEAD_LINES))
    separators = list(dict.fromkeys([usual, *SEPARATORS]))
    if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
        head[0], separators = "", [hint[1]]
    header = find_header(origin, {one: _split_head(head, one) for one in separators}, rules.known)
    if header is None:
        if any(map(str.strip, lines)):
            raise UsageError(f"{origin}: the header should be among the first {HEAD_LINES} lines.")
        return Spool(origin, [])
    usual_limit = csv.field_size_limit(ROW.characters + 1)  # that is less than a long article
    try:
        records = _split_body(origin, header, head[header.line - 1 :], lines, rules)
        return read_table(origin, header, records, rules)
    finally:
        csv.field_size_limit(usual_limit)


def _split_head(head: list[str], separator: str) -> dict[int, list[str]]:
    rows: dict[int, list[str]] = {}
    with suppress(UsageError):  # a long cell, which is no header's
        lines = (line[:100_000] for line in head)
        rows.update(_split("", lines, 1, delimiter=separator, skipinitialspace=True, strict=False))
    return rows


def _split_body(
    origin: str, header: Header, head: list[str], rest: Iterator[str], rules: Rules
) -> Records:
    lines: Iterable[str] = chain(head, rest)
    separator, dialect = header.separator, dict[str, Any]()
    if separator == "," and len(header.cells) == 1:
        separator = _NO_SEPARATOR  # a spreadsheet that separates by semicolons quotes no comma
    elif separator != "\t":
        # Only a header typed as "a, b" says that a space after a comma is not part of the cell.
        names = head[0].rstrip(f"{separator} \n")
        dialect["skipinitialspace"] = 0 < names.count(f"{separator} ") == names.count(separator)
    elif not head[0].startswith('"'):
        lines = Spool(origin, enumerate(lines, header.line))
        if not _is_quoted_tsv(lines, header.line, rules):
            dialect["quoting"] = csv.QUOTE_NONE
    return _split(origin, lines, header.line, delimiter=separator, **dialect)


def _split(origin: str, lines: Iterable[str], first: int, **dialect: Any) -> Records:
    """Yield each row's cells with the number of its first line, counting from `first`."""
    reader, start = csv.reader(lines, **{"strict": True, **dialect}), first
    try:
        for cells in reader:
            yield start, cells
            start = first + reader.line_num
    except csv.Error as error:
        cause = f"a quoted cell does not end where it should ({error})."
        raise UsageError(
            f"{origin}, line {start}: {ROW.too_long if 'field limit' in cause else cause} Close a "
            'quoted cell with a quote, and write a quote inside it as "".'
        ) from error


def _is_quoted_tsv(lines: Spool, first: int, rules: Rules) -> bool:
    """Tell whether cells are quoted as by spreadsheets. In most other files a quote is text."""
    widths: set[int] = set()
    seen: dict[str, int] = {}  # each use of quotes, and the first line that shows it
    try:
        for line, cells in _split(lines.origin, lines, first, delimiter="\t"):
            if len(cells) > 1 or "".join(cells).strip():
                widths.add(len(cells))
                for use in _uses_of_quotes(cells, next(lines.read([line - first]))):
                    seen.setdefault(use, line)
    except UsageError:
        return False
    is_ragged = len({line.count("\t") for line in lines if "\t" in line or line.strip()}) > 1
    doubtful = seen.get("around rows" if is_ragged else "around lines")
    if doubtful and (is_ragged or len(widths) == 1):
        rules.refuse(
            f"{lines.origin}, line {doubtful + 1}: this is either a row or the rest of a quoted "
            "cell from the line above. Save the file as CSV or JSON Lines, which leave no doubt."
        )
    if is_ragged:
        return True
    is_quoted = len(widths) == 1 and not seen.keys() & {"bare", "needless"}
    # A spreadsheet that quotes one cell for its comma quotes them all.
    if seen.keys() >= {"around a comma", "bare comma"} and "escaping" not in seen:
        is_quoted &= rules.is_version_1
    line = seen.get("around a comma") or seen.get("around a semicolon") or 0
    if is_quoted and line and "escaping" not in seen:
        place = f"{lines.origin}, line {line}"
        logger.warning(f"{place}: the quotes around a cell are read as a spreadsheet's.")
    return is_quoted


def _uses_of_quotes(cells: list[str], first_line: str) -> Iterator[str]:
    if len(lines := "\t".join(cells).split("\n")) > 1:
        yield "around lines"
        ends = lines[0], lines[-1].lstrip("\t")  # as a stray quote joins two whole rows
        if all(line.count("\t") == len(cells) - 1 > 0 for line in ends):
            yield "around rows"
    elif '"' in first_line or "," in first_line:
        for cell, raw in zip(cells, first_line.removesuffix("\n").split("\t"), strict=False):
            if '"' in cell:
                yield "bare" if cell == raw else "escaping"
            elif cell != raw and ";" in cell:  # Excel quotes for its list separator even here
                yield "around a semicolon"
            elif cell != raw:
                yield "around a comma" if "," in cell else "needless"
            elif "," in cell:
                yield "bare comma"
