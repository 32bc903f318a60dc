"""Checking that rows have something to compare a completion with."""

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.table import Rows, references_of


def require_references(key: str, rows: Rows, column: str | None = None) -> None:
    for index, row in enumerate(rows):
        try:
            if not any(text.strip() for text in references_of(row, column)):
                raise UsageError(
                    "it has no reference. Give it `references` or a `completion`, or name their "
                    "column in data.columns."
                )
        except UsageError as error:
            raise UsageError(f"{key} cannot use {rows.place(index)}: {error}") from error
