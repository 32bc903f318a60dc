"""Choosing the rows to evaluate on."""

from onetrunk.data.columns.table import Rows


def spread_over(rows: Rows, most: int | None) -> Rows:
    """Evenly, since files are often sorted."""
    if most is None or most >= len(rows):
        return rows
    return rows.select(index * len(rows) // most for index in range(most))
