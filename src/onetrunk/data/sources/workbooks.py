"""Excel workbooks, whose sheets are tables."""

import re
import warnings
from datetime import datetime, time
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import fold_name
from onetrunk.data.sources.datasets import explain_failure
from onetrunk.data.sources.header import HEAD_LINES, Header, Records, find_header
from onetrunk.data.sources.limits import check_unpacked_size
from onetrunk.data.sources.rules import Rules
from onetrunk.data.sources.splits import WHOLE, Splits, splits_named_in
from onetrunk.data.sources.stores import Store
from onetrunk.data.sources.tables import read_table

_PLAIN_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")


def open_sheets(path: Path, rules: Rules) -> Splits:
    """Return the visible sheets as splits, without those of notes if others name a column."""
    named, others = dict[str, Any](), dict[str, Any]()
    for sheet in _load_sheets(path, rules.key):
        origin = f"{path}, sheet {sheet.title}"
        head = islice(sheet.iter_rows(), HEAD_LINES)
        rows = {row[0].row: [_write_cell(cell, is_text=True) for cell in row] for row in head}
        if header := find_header(origin, {",": rows}, rules.known):
            names_column = rules.known.intersection(map(fold_name, header.cells))
            opener = partial(_read_sheet, origin, sheet, header, rules)
            (named if names_column else others)[sheet.title] = opener
    return named or others


def lone_sheet_as_whole(sheets: Splits) -> Splits:
    """Drop the name of a lone sheet, unless it is that of a split."""
    if len(sheets) == 1 and not splits_named_in(name := next(iter(sheets))):
        return {WHOLE: sheets[name]}
    return sheets


def read_only_sheet(path: Path, rules: Rules) -> Store:
    if len(sheets := open_sheets(path, rules)) != 1:
        raise UsageError(
            f"{rules.key}: {path} has {len(sheets)} sheets of rows. Name the file and one sheet, "
            "as in {name: ..., split: ...}."
        )
    return sheets.popitem()[1]()


def _load_sheets(path: Path, key: str) -> list[Any]:
    """Load the sheets, with each formula's result and with merged cells filled in."""
    from openpyxl import load_workbook

    with explain_failure(key, str(path), "an Excel workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions that it leaves out
        with ZipFile(path) as archive:
            check_unpacked_size(path, sum(part.file_size for part in archive.infolist()))
        book = load_workbook(path)
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        cells = (cell for sheet in sheets for row in sheet.iter_rows() for cell in row)
        formulas = [cell for cell in cells if cell.data_type == "f"]
        results = load_workbook(path, data_only=True) if formulas else book
    for cell in formulas:
        result = results[cell.parent.title][cell.coordinate]
        if result.value is None and result.data_type == "n":
            raise UsageError(
                f"{path}, sheet {cell.parent.title}: the formula in {cell.coordinate} has no "
                "result yet. Open the file in a spreadsheet, and save it."
            )
        cell.value, cell.data_type = result.value, result.data_type
    for sheet in sheets:
        for span in list(sheet.merged_cells.ranges):
            sheet.unmerge_cells(span.coord)
            first = sheet.cell(span.min_row, span.min_col)
            # A title spans columns, while a value that several rows share spans those rows.
            for row in range(span.min_row + 1, span.max_row + 1):
                sheet.cell(row, span.min_col, first.value).number_format = first.number_format
    return sheets


def _read_sheet(origin: str, sheet: Any, header: Header, rules: Rules) -> Store:
    def write_rows() -> Records:
        texts = [rules.is_text(fold_name(name)) for name in header.cells]
        for row in sheet.iter_rows(min_row=header.line):
            for cell, name in zip(row, header.cells, strict=True):
                if cell.data_type == "e" and fold_name(name) in rules.known:
                    raise UsageError(f"{origin}: {cell.coordinate} holds the error {cell.value}.")
            yield row[0].row, list(map(_write_cell, row, texts))

    return read_table(origin, header, write_rows(), rules)


def _write_cell(cell: Any, is_text: bool) -> str:
    """Write a cell's value. Text for a model has the zeros and the % that the sheet shows."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # as Excel holds it
    if not (shown := _PLAIN_FORMAT.fullmatch(cell.number_format)) or (shown[3] and not is_text):
        return f"{number:f}"
    whole, _, decimals = f"{number.scaleb(2 * len(shown[3])):f}".partition(".")
    decimals = decimals.ljust(len(shown[2] or ""), "0")
    return f"{whole.zfill(len(shown[1]))}.{decimals}".removesuffix(".") + shown[3]
