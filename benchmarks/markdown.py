"""Markdown tables, which can be printed a row at a time."""

from collections.abc import Sequence


def row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def header(columns: Sequence[str]) -> str:
    return f"{row(columns)}\n{row(['---'] * len(columns))}"
