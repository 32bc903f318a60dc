"""Splitting a table's lines into cells."""

import csv
from collections.abc import Iterable, Iterator
from typing import Any

from onetrunk.errors import UsageError
from onetrunk.rows.limits import ROW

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
    widths, swallowed, quotes_as_needed = set(), None, True
    try:
        for line, cells, written in records(origin, lines, start, delimiter="\t"):
            widths.add(len(cells))
            if len(written) > 1:
                swallowed = swallowed or line + 1
            elif '"' in written[0]:
                # A writer that quotes does so for exactly the cells that hold a quote.
                pairs = zip(cells, written[0].removesuffix("\n").split("\t"), strict=False)
                quotes_as_needed &= all(('"' in cell) == (cell != raw) for cell, raw in pairs)
    except UsageError:
        return False
    if len({line.count("\t") for line in again if "\t" in line or line.strip()}) > 1:
        return True
    if len(widths) == 1 and swallowed:
        raise UsageError(
            f"{origin}, line {swallowed}: this is either a row or the rest of a quoted cell "
            "from the line above. Save the file as CSV or JSON Lines, which leave no doubt."
        )
    return len(widths) == 1 and quotes_as_needed
