"""Splitting a table's lines into cells."""

import csv
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.data.sources.limits import ROW

logger = logging.getLogger(__name__)

Record = tuple[int, list[str], list[str]]  # the line on which it starts, its cells, and its lines


def records(origin: str, lines: Iterable[str], start: int, **dialect: Any) -> Iterator[Record]:
    """Blank lines are left out. `start` is the number of the first line."""
    taken: list[str] = []

    def taking() -> Iterator[str]:
        size = 0
        for line in lines:
            size = size + len(line) if taken else len(line)
            if taken and size > ROW.characters:
                raise UsageError(f"{origin}, line {start}: {ROW.too_long} Is a quote left open?")
            taken.append(line)
            yield line

    reader = csv.reader(taking(), strict=True, **dialect)
    while True:
        usual_limit = csv.field_size_limit(ROW.characters + 1)  # that is less than a long article
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = (
                f"a quoted cell does not end where it should ({error}). "
                'Close it with a quote, and write a quote inside it as "".'
            )
            cause = ROW.too_long if "field limit" in str(error) else cause
            raise UsageError(f"{origin}, line {start}: {cause}") from error
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        if len(cells) > 1 or taken[0].strip():
            yield start, cells, taken
        start, taken = start + len(taken), []


def is_quoted_tsv(origin: str, lines: Iterable[str], again: Iterable[str], start: int) -> bool:
    """Spreadsheets and pandas quote cells as in CSV. In most other files a quote is just text."""
    widths: set[int] = set()
    seen: dict[str, int] = {}  # each use of quotes, and the first line that shows it
    try:
        for line, cells, written in records(origin, lines, start, delimiter="\t"):
            widths.add(len(cells))
            for use in _uses_of_quotes(cells, written):
                seen.setdefault(use, line)
    except UsageError:
        return False

    def doubt(use: str, reading: str) -> None:
        if use in seen:
            logger.warning(f"{origin}, line {seen[use]}: {reading}. If not, save it as CSV.")

    if len({line.count("\t") for line in again if "\t" in line or line.strip()}) > 1:
        doubt("around rows", "a quoted cell is taken to run on over lines that look like rows")
        return True
    if len(widths) == 1 and "around lines" in seen:
        raise UsageError(
            f"{origin}, line {seen['around lines'] + 1}: this is either a row or the rest of a "
            "quoted cell from the line above. Save the file as CSV or JSON Lines, which leave no "
            "doubt."
        )
    if len(widths) != 1 or "bare" in seen:
        return False
    if "needless" in seen:
        doubt("needless", "the quotes around a cell are taken to be part of its text")
        return False
    if "escaping" not in seen:
        doubt("around a comma", "the quotes around a cell are taken to be a spreadsheet's")
    return True


def _uses_of_quotes(cells: list[str], written: list[str]) -> Iterator[str]:
    if len(written) > 1:
        yield "around lines"
        if any("\t" in cell and "\n" in cell for cell in cells):
            yield "around rows"
    elif '"' in written[0]:
        for cell, raw in zip(cells, written[0].removesuffix("\n").split("\t"), strict=False):
            if '"' in cell:
                yield "bare" if cell == raw else "escaping"
            elif cell != raw:  # Excel quotes for its list separator even between tabs
                yield "around a comma" if "," in cell or ";" in cell else "needless"
