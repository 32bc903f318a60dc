"""What a completion should be true to, read from its row: a document or a table."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.types import Row
from onetrunk.data.columns.messages import as_plain_text
from onetrunk.data.columns.names import ABSENT, as_texts, column_paths, look_up
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.words import find_words

_CELL_KEYS = {"value", "key", "attribute", "column", "is_header", "row_span", "column_span"}


class Table(NamedTuple):
    values: list[str]  # all that a completion may draw on
    to_mention: list[str]


def read_source(row: Row, config: MetricConfig) -> str | Table:
    assert config.source_column is not None
    read = _read_table if config.metric == "parent" else _read_document
    return read(row, config.source_column)


def _read_document(row: Row, column: str) -> str:
    """Return a text, the lines of a list, or what a chat has beside its system message."""
    value = _read_column(row, column)
    if column == "prompt" and isinstance(value, list):
        value = as_plain_text([turn for turn in value if turn["role"] != "system"])
    document = "" if value is None else "\n".join(as_texts(column, value))
    if not find_words(document):
        raise UsageError(f"{column!r} has no text to check a completion against.")
    return document


def _read_table(row: Row, column: str) -> Table:
    table = _parse_json(_read_column(row, column))
    if not isinstance(table, Mapping | list | tuple):
        raise UsageError(
            f'{column!r} should be a table, as in {{"name": "Aromi", "area": "riverside"}} or '
            f'["Aromi", "riverside"]; found {table!r:.60}.'
        )
    if row.get("highlighted_cells") is not None and column == "table":
        found = _read_totto(row)
    elif isinstance(table, Mapping) and table.get("highlighted_cells") is not None:
        found = _read_totto(table)
    elif table and all(isinstance(line, list | tuple) and len(line) == 2 for line in table):
        raise UsageError(
            f"{column!r} lists pairs, whose first parts may be keys or values. Write it as a "
            'record, as in {"name": "Aromi"}, or as one list of values.'
        )
    else:
        found = Table(values := list(_list_values(table)), values)
    if not found.to_mention:
        raise UsageError(f"{column!r} has no value for a completion to mention.")
    return found


def _read_totto(record: Mapping[str, Any]) -> Table:
    """Read a record of ToTTo, in which only the titles and the highlighted cells are asked for."""
    cells, places = _parse_json(record.get("table")), _parse_json(record["highlighted_cells"])
    try:
        highlighted = [cells[line][place] for line, place in places]
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError("'highlighted_cells' should list cells as [row, column].") from error
    titles = [record.get("table_page_title"), record.get("table_section_title")]
    values = _list_values([cells, titles, record.get("table_section_text")])
    return Table(list(values), list(_list_values([highlighted, titles])))


def _list_values(table: Any) -> Iterator[str]:
    if isinstance(table, Mapping):
        table = list(table.values())
    if isinstance(table, list | tuple):
        for item in table:
            is_cell = isinstance(item, Mapping) and {"value"} <= item.keys() <= _CELL_KEYS
            yield from _list_values(item["value"] if is_cell else item)
    elif table is not None and table == table and str(table).strip():  # NaN is pandas' null
        yield str(table)


def _read_column(row: Row, column: str) -> Any:
    if (value := look_up(row, column)) is ABSENT:
        raise UsageError(
            f"no column {column!r}. Name it in the metric's `source`. "
            f"{suggest(column, column_paths(row))}"
        )
    return value


def _parse_json(value: Any) -> Any:
    """Parse a list or a record that a CSV cell holds."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value
