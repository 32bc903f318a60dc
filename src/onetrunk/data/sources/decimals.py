"""Columns of numbers that were saved with decimal commas."""

import logging
import re

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import fold_name

logger = logging.getLogger(__name__)

_GROUP_MARKS = ". \u00a0\u202f"
_NUMBER = re.compile(
    rf"[-+]?(\d+|[1-9]\d{{0,2}}([{_GROUP_MARKS}]\d{{3}})+(?=,))(,\d+)?([eE][-+]?\d+)?"
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_TO_POINT = str.maketrans(",", ".", _GROUP_MARKS)


def with_point(cell: str) -> str:
    return cell.translate(_TO_POINT) if "," in cell else cell


class CommaColumn:
    """Is shown every cell of a column, and then tells whether its commas are decimal ones."""

    def __init__(self, name: str, has_semicolons: bool) -> None:
        self._name = name
        self._holds_numbers = fold_name(name) == "reward"  # so doubt is an error
        self._has_semicolons = has_semicolons
        self._is_certain = False
        self._comma: tuple[int, str] | None = None  # the first number that has one, and its line
        self._other: tuple[int, str] | None = None  # the first cell that is no such number

    def see(self, line: int, cell: str) -> None:
        cell = cell.strip()
        if not _NUMBER.fullmatch(cell):
            if self._other is None and cell.lower() not in _NO_VALUE:
                self._other = line, cell
        elif "," in cell:
            self._comma = self._comma or (line, cell)
            self._is_certain = self._is_certain or not _THOUSANDS.fullmatch(cell)

    def settle(self, origin: str) -> bool:
        is_expected = self._has_semicolons or self._holds_numbers
        if self._comma is None or not (is_expected or (self._is_certain and self._other is None)):
            return False
        line, cell = self._comma
        found = f"{origin}, line {line}: {cell!r} in the column {self._name!r}"
        if self._other is not None:
            doubt = f"line {self._other[0]} has {self._other[1]!r:.40} there"
        elif not self._is_certain:
            doubt = "its comma could mark decimals or thousands"
        elif not is_expected:
            doubt = "in a file without semicolons it could be a list"
        else:
            logger.warning(f"{found} is read as {with_point(cell)!r}, and its other numbers alike.")
            return True
        if self._holds_numbers:
            raise UsageError(f"{found} is in doubt, since {doubt}. Write decimals with a point.")
        logger.warning(f"{found} is left as it is, since {doubt}. Write decimals with a point.")
        return False
