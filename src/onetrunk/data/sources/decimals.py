"""Columns of numbers that were saved with decimal commas."""

import logging
import re
from collections.abc import Callable

from onetrunk.data.columns.names import fold_name
from onetrunk.data.sources.rules import Rules
from onetrunk.data.sources.stores import Spool

logger = logging.getLogger(__name__)

_GROUP_MARKS = ". \u00a0\u202f"
_GROUPED = rf"[1-9]\d{{0,2}}([{_GROUP_MARKS}]\d{{3}})+(?=,)"
_EXPONENT = r"([eE][-+]?\d+)?"
_KINDS = re.compile(
    r"(?P<comma_or_thousands>[-+]?[1-9]\d{0,2},\d{3})"
    r"|(?P<point_or_thousands>[-+]?[1-9]\d{0,2}\.\d{3})"
    rf"|(?P<comma>[-+]?(\d+|{_GROUPED}),\d+{_EXPONENT})"
    rf"|(?P<neutral>[-+]?\d+{_EXPONENT}|(?i:-|#?n/a|na|nan|null|none|))"
)
_TO_POINT = str.maketrans(",", ".", _GROUP_MARKS)
_LIST = re.compile(r"[^,]*|\s*(0|[1-9]\d*),(0|[1-9]\d*)\s*")


class NumberOrList(str):
    """A cell such as `0,2`. It stays as it was typed, and `float` reads it as a decimal."""

    __slots__ = ()

    def __float__(self) -> float:
        return float(self.replace(",", "."))


def _with_point(cell: str) -> str:
    return cell.translate(_TO_POINT) if "," in cell else cell


def find_decimal_commas(
    cells: Spool, names: list[str], has_semicolons: bool, rules: Rules
) -> dict[int, Callable[[str], str]]:
    """Choose the columns with decimal commas, and how each is read. Text for a model has none."""
    folded = dict(enumerate(map(fold_name, names)))
    rewards = {at for at, name in folded.items() if name in rules.rewards}
    others = {at for at, name in folded.items() if rules.is_version_1 or not rules.is_text(name)}
    columns = _classify(cells, (rewards | others) if has_semicolons else rewards)
    chosen: dict[int, Callable[[str], str]] = {}
    for at, kinds in sorted(columns.items()):
        other = kinds.get("other") or kinds.get("point_or_thousands")
        comma = kinds.get("comma") or kinds.get("comma_or_thousands")
        line, cell = comma or other or (0, "")
        found = f"{cells.origin}, line {line}: {cell!r} in the column {names[at]!r}"
        doubt = None
        if comma and other:
            doubt = f"line {other[0]} has {other[1]!r:.40} there"
        elif "comma" in kinds:
            is_open = at not in rewards and not rules.is_version_1
            if is_open and all(_LIST.fullmatch(row[at]) for row in cells):
                chosen[at] = NumberOrList
            else:
                logger.warning(f"{found} is read as {_with_point(cell)!r}, and the others alike.")
                chosen[at] = _with_point
        elif comma or (has_semicolons and other and "other" not in kinds):
            doubt = "it could have decimals or thousands"
        if doubt and at in rewards:
            remedy = "Write decimals as in 1.2340, and no mark for thousands"
            rules.refuse(f"{found} is in doubt, since {doubt}. {remedy}.")
    return chosen


def _classify(cells: Spool, wanted: set[int]) -> dict[int, dict[str, tuple[int, str]]]:
    """Find, for each wanted column, the first cell of each kind and its line."""
    columns: dict[int, dict[str, tuple[int, str]]] = {at: {} for at in wanted}
    for line, row in zip(cells.numbers, cells, strict=True) if wanted else ():
        for at, kinds in columns.items():
            match = _KINDS.fullmatch(cell := row[at].strip())
            kinds.setdefault(str(match.lastgroup) if match else "other", (line, cell))
    return columns
