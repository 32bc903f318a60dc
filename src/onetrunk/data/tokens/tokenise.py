"""Rows as token ids: tokenised once, with a count of all that was shortened or dropped."""

import logging
from collections.abc import Iterable, Iterator
from typing import Protocol

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Example, Row, Text
from onetrunk.data.columns.table import Rows
from onetrunk.data.tokens.batch_tokenizer import BatchTokenizer, Request
from onetrunk.data.tokens.cache import fingerprint, load_table, store_table
from onetrunk.data.tokens.table import Encoded, TokenTable

logger = logging.getLogger(__name__)

# What was done to one row, as sentences with a place for the count.
Notes = set[str]

_MANY_ROWS = 20_000
_BATCH_ROWS = 512
_BATCH_CHARACTERS = 2**20


class Encoder(Protocol):
    tokens: BatchTokenizer

    @property
    def settings(self) -> object:
        """All that decides the ids, the tokenizer and the rows aside."""

    def content(self, row: Row) -> object:
        """The part of a row that decides its ids. Every row is shown here before any is encoded."""

    def foreseen(self, row: Row) -> Iterable[Request]:
        """What `example` will ask of the tokenizer, if the row needs no cut."""

    def example(self, row: Row, notes: Notes) -> Example:
        """Empty for a row that is dropped."""

    def check(self, text: Text) -> None:
        """Raises a UsageError for ids that are too many or too large for the model."""


def table_name(rows: Rows, encoder: Encoder) -> str:
    """A hash of all that decides the ids."""
    return fingerprint(map(encoder.content, rows), encoder.settings, encoder.tokens.tokenizer)


def tokenise(rows: Rows, encoder: Encoder, cache: bool, name: str | None = None) -> TokenTable:
    table = _table(name or table_name(rows, encoder), rows, encoder, cache)
    report = [note.format(f"{count} of {len(rows)}") for note, count in sorted(table.notes.items())]
    if not table:
        raise UsageError(f"{rows.key}: no row is left: {'; '.join(report)}.")
    for line in report:
        logger.warning(f"{rows.key}: {line}.")
    return table


def _table(name: str, rows: Rows, encoder: Encoder, cache: bool) -> TokenTable:
    if cache and (table := load_table(name)) is not None:
        _check_again(rows, encoder, table)
        return table
    if len(rows) >= _MANY_ROWS:
        logger.warning(f"{rows.key}: tokenising {len(rows):,} rows.")
    table = store_table(name, _encoded(rows, encoder)) if cache else None
    return TokenTable.of(_encoded(rows, encoder)) if table is None else table


def _encoded(rows: Rows, encoder: Encoder) -> Iterator[Encoded]:
    for index, row in enumerate(_looking_ahead(rows, encoder)):
        notes: Notes = set()
        try:
            example = encoder.example(row, notes)
            for text in example:
                encoder.check(text)
        except UsageError as error:
            raise UsageError(f"{rows.place(index)}: {error}") from error
        yield example, notes


def _looking_ahead(rows: Rows, encoder: Encoder) -> Iterator[Row]:
    """The rows, each after its texts have been encoded along with its neighbours'."""
    batch: list[Row] = []
    requests: list[Request] = []
    characters = 0
    for count, row in enumerate(rows, 1):
        batch.append(row)
        try:
            for request in encoder.foreseen(row):
                requests.append(request)
                characters += len(request[1])
        except UsageError:
            pass  # it is raised again in the row's turn, with its place
        if len(batch) == _BATCH_ROWS or characters >= _BATCH_CHARACTERS or count == len(rows):
            encoder.tokens.prepare(requests)
            yield from batch
            batch, requests, characters = [], [], 0
    encoder.tokens.prepare(())


def _check_again(rows: Rows, encoder: Encoder, table: TokenTable) -> None:
    """The model is no part of an entry's name. If it takes the extremes, it takes the rest."""
    for index in table.extremes:
        try:
            for text in table[index]:
                encoder.check(text)
        except UsageError as error:
            raise UsageError(f"{rows.place(int(table.row_indices[index]))}: {error}") from error
