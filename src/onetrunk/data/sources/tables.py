"""From the cells under a header to rows. Every cell is text."""

import logging
import re
from collections import Counter
from collections.abc import Iterable

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import Row, tidy_name
from onetrunk.data.sources.decimals import find_decimal_commas
from onetrunk.data.sources.header import Header, Records
from onetrunk.data.sources.rules import Rules
from onetrunk.data.sources.stores import Spool, Store

logger = logging.getLogger(__name__)

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_TOTALS = re.compile(r"\s*(grand )?(totals?|sum|summe|gesamt)\b[-+:%.,\d\s]*", re.IGNORECASE)


def read_table(origin: str, header: Header, records: Records, rules: Rules) -> Store:
    """Check a table's records, of which the first is the header, and name their cells."""
    if header.titles:
        skipped = f"skipped {header.titles} lines of text"
        logger.warning(f"{origin}: {skipped} above the header on line {header.line}.")
    place = f"{origin}, line {header.line}"
    names = [tidy_name(name) for name in next(records)[1]]
    _refuse_repeats(place, filter(None, names))
    cells = Spool(origin, _check_rows(origin, header._replace(cells=names), records, rules))
    # Spreadsheets save columns that were once used, with neither a name nor cells.
    used = [at for at, name in enumerate(names) if name or any(row[at].strip() for row in cells)]
    _refuse_repeats(place, (names[at] for at in used))
    if [bool(names[at]) for at in used] == [True, False]:
        rules.refuse(f"{place}: this names one column of 2. Name both, or remove it if a title.")
    last = next(cells.read([len(cells) - 1])) if len(cells) > 2 and len(used) > 1 else []
    if _TOTALS.fullmatch(" ".join(last)):
        rules.refuse(f"{cells.place(-1)}: this looks like a row of totals. Remove it.")
    decimals = find_decimal_commas(cells, names, header.separator == ";", rules)

    def name_cells(row: list[str]) -> Row:
        return {names[at]: decimals.get(at, str)(row[at]) for at in used}

    table = Spool(origin, zip(cells.numbers, map(name_cells, cells), strict=True))
    table.is_table = True
    return table


def _check_rows(origin: str, header: Header, records: Records, rules: Rules) -> Records:
    names, empty, first_empty = [name.lower() for name in header.cells], 0, 0
    for line, cells in records:
        if not any(map(str.strip, cells)):
            if len(cells) > 1:
                empty, first_empty = empty + 1, first_empty or line
            continue
        if len(cells) != len(names):
            raise UsageError(
                f"{origin}, line {line}: {len(cells)} cells, but the header on line {header.line} "
                f"has {len(names)}. It should name every column, and a cell that holds "
                f"{SEPARATORS[header.separator]} or line breaks needs double quotes around it."
            )
        is_like_header = cells[-1].strip().lower() == names[-1]
        if is_like_header and [tidy_name(cell).lower() for cell in cells] == names:
            rules.refuse(f"{origin}, line {line}: the header appears again. Remove it.")
        yield line, cells
    if empty:
        logger.warning(f"{origin}: skipped {empty} empty rows, from line {first_empty} on.")


def _refuse_repeats(place: str, names: Iterable[str]) -> None:
    for name in (name for name, count in Counter(names).items() if count > 1):
        if name:
            raise UsageError(f"{place}: the column {name!r} appears twice. Rename one of them.")
        raise UsageError(
            f"{place}: several columns have no name. If this line is a title, the header is "
            "found once data.columns names one of its columns."
        )
