"""Rows as token ids: tokenised once, with a count of all that was shortened or dropped."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from transformers import PreTrainedTokenizerBase

from onetrunk.data.store import TokenTable, fingerprint
from onetrunk.errors import UsageError
from onetrunk.rows.table import Rows
from onetrunk.types import Example, Row, Text

logger = logging.getLogger(__name__)

# What was done to one row, as sentences with a place for the count.
Notes = set[str]

_MANY_ROWS = 20_000


class Encoder(Protocol):
    tokenizer: PreTrainedTokenizerBase

    @property
    def settings(self) -> object:
        """All that decides the ids, the tokenizer and the rows aside."""

    def content(self, row: Row) -> object:
        """The part of a row that decides its ids. Every row is shown here before any is encoded."""

    def example(self, row: Row, notes: Notes) -> Example:
        """Empty for a row that is dropped."""

    def check(self, text: Text) -> None:
        """Raises a UsageError for ids that the model cannot take."""


def tokenised(rows: Rows, encoder: Encoder, cache: bool) -> TokenTable:
    name = fingerprint(map(encoder.content, rows), encoder.settings, encoder.tokenizer)
    table = TokenTable.load(name) if cache else None
    if table is None:
        notes: Counter[str] = Counter()
        table = TokenTable.of(_encoded(rows, encoder, notes), notes)
        table = table.stored(name) if cache else table
    else:
        for index, example in zip(table.row_indices, table, strict=True):
            with _at(rows, index):
                for text in example:
                    encoder.check(text)
    report = [note.format(f"{count} of {len(rows)}") for note, count in sorted(table.notes.items())]
    if not table:
        raise UsageError(f"{rows.key}: no row is left: {'; '.join(report)}.")
    for line in report:
        logger.warning(f"{rows.key}: {line}.")
    return table


def _encoded(rows: Rows, encoder: Encoder, notes: Counter[str]) -> Iterator[tuple[int, Example]]:
    if len(rows) >= _MANY_ROWS:
        logger.warning(f"{rows.key}: tokenising {len(rows):,} rows.")
    for index, row in enumerate(rows):
        noted: Notes = set()
        with _at(rows, index):
            example = encoder.example(row, noted)
            for text in example:
                encoder.check(text)
        notes.update(noted)
        if example:
            yield index, example


@contextmanager
def _at(rows: Rows, index: int) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{rows.place(index)}: {error}") from error
