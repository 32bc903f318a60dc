"""Rows as token ids: tokenised once and in batches, with a count of what was cut or dropped."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Literal, Protocol

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Example, Ids, Row, Text
from onetrunk.data.columns.table import Rows
from onetrunk.data.tokens.table import Encoded, TokenTable, fingerprint, load_table, store_table
from onetrunk.data.tokens.word_cache import WordCache

logger = logging.getLogger(__name__)

Way = Literal["bare", "wrapped", "target"]
Request = tuple[Way, str]

# What was done to one row, as sentences with a place for the count.
Notes = set[str]

_MANY_ROWS = 20_000
_BATCH_ROWS = 512
_BATCH_CHARACTERS = 2**20


class BatchTokenizer:
    """Encodes foreseen texts in one batch and others singly, with the same ids either way."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._ready: dict[Way, dict[str, Ids]] = {}
        self._doubled_bos = [tokenizer.bos_token_id] * 2
        self._is_only_its_backend = all(
            getattr(type(tokenizer), method, None) is getattr(PreTrainedTokenizerFast, method)
            for method in ("encode", "__call__", "_encode_plus")
        )
        self._line_break = self.bare_ids("\n")

    def prepare(self, requests: Iterable[Request]) -> None:
        """Encode these texts in one batch, in place of the batch before."""
        self._ready = {}
        for way, text in requests:
            if _is_encodable(text):
                self._ready.setdefault(way, {})[text] = []
        for way, ready in self._ready.items():
            texts = list(ready)
            ready.update(zip(texts, self._encode_batch(way, texts), strict=True))

    def bare_ids(self, text: str) -> Ids:
        """Encode text that holds its own special tokens, as a chat template's does."""
        return self._ids("bare", text)

    def wrapped_ids(self, text: str) -> Ids:
        """Encode text with the model's special tokens, and one BOS if it has its own."""
        ids = self._ids("wrapped", text)
        return ids[1:] if ids[:2] == self._doubled_bos else ids

    def following_ids(self, text: str) -> Ids:
        """Encode a continuation after a line break, where SentencePiece adds no space."""
        ids = self.bare_ids(f"\n{text}")
        if ids[: len(self._line_break)] == self._line_break:
            return ids[len(self._line_break) :]
        return self.bare_ids(text)

    def target_ids(self, text: str) -> Ids:
        """Encode text as an encoder-decoder's labels."""
        return self._ids("target", text)

    def _ids(self, way: Way, text: str) -> Ids:
        ids = self._ready.get(way, {}).get(text)
        return self._encode_one(way, require_encodable(text)) if ids is None else ids

    def _encode_one(self, way: Way, text: str) -> Ids:
        if way == "target":
            return self.tokenizer(text_target=text, verbose=False)["input_ids"]
        return self.tokenizer.encode(text, add_special_tokens=way == "wrapped", verbose=False)

    def _encode_batch(self, way: Way, texts: list[str]) -> list[Ids]:
        if not self._is_only_its_backend:
            return [self._encode_one(way, text) for text in texts]
        if way == "target":
            return self.tokenizer(text_target=texts, verbose=False)["input_ids"]
        self._encode_one(way, "")  # clears the backend of the padding and truncation of other calls
        return self._words.encode(texts, wrapped=way == "wrapped")

    @cached_property
    def _words(self) -> WordCache:
        return WordCache(self.tokenizer.backend_tokenizer)


def require_encodable(text: str) -> str:
    if not _is_encodable(text):
        raise UsageError("the text holds half of a surrogate pair. Remove it.")
    return text


def _is_encodable(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class Encoder(Protocol):
    tokens: BatchTokenizer

    @property
    def settings(self) -> object:
        """All that decides the ids, the tokenizer and the rows aside."""

    def content(self, row: Row) -> object:
        """Return the part of a row that decides its ids. All rows come here before encoding."""

    def foresee(self, row: Row) -> Iterable[Request]:
        """List the texts that `encode` will ask of the tokenizer, if the row needs no cut."""

    def encode(self, row: Row, notes: Notes) -> Example:
        """Encode a row as texts, or as none if it is dropped."""

    def check(self, text: Text) -> None:
        """Raise a UsageError for ids that are too many or too large for the model."""


def table_name(rows: Rows, encoder: Encoder) -> str:
    """Hash all that decides the ids, to name the cache entry."""
    return fingerprint(map(encoder.content, rows), encoder.settings, encoder.tokens.tokenizer)


def tokenise(rows: Rows, encoder: Encoder, cache: bool, name: str | None = None) -> TokenTable:
    """Encode the rows, or load their ids from the cache, and report what was cut or dropped."""
    table = _load_or_encode(name or table_name(rows, encoder), rows, encoder, cache)
    _check_extremes(rows, encoder, table)
    report = [note.format(f"{count} of {len(rows)}") for note, count in sorted(table.notes.items())]
    if not table:
        raise UsageError(f"{rows.key}: no row is left: {'; '.join(report)}.")
    for line in report:
        logger.warning(f"{rows.key}: {line}.")
    return table


def _load_or_encode(name: str, rows: Rows, encoder: Encoder, cache: bool) -> TokenTable:
    if cache and (table := load_table(name)) is not None:
        return table
    if len(rows) >= _MANY_ROWS:
        logger.warning(f"{rows.key}: tokenising {len(rows):,} rows.")
    table = store_table(name, _encode_rows(rows, encoder)) if cache else None
    return TokenTable.of(_encode_rows(rows, encoder)) if table is None else table


def _encode_rows(rows: Rows, encoder: Encoder) -> Iterator[Encoded]:
    for index, row in enumerate(_prefetch(rows, encoder)):
        notes: Notes = set()
        try:
            example = encoder.encode(row, notes)
            # A misfit shows early. The table's extremes stand for the other rows.
            for text in example if index < _BATCH_ROWS else ():
                encoder.check(text)
        except UsageError as error:
            raise UsageError(f"{rows.place(index)}: {error}") from error
        yield example, notes


def _prefetch(rows: Rows, encoder: Encoder) -> Iterator[Row]:
    """Yield the rows, each after its texts have been encoded along with its neighbours'."""
    batch: list[Row] = []
    requests: list[Request] = []
    characters = 0
    for count, row in enumerate(rows, 1):
        batch.append(row)
        try:
            for request in encoder.foresee(row):
                requests.append(request)
                characters += len(request[1])
        except UsageError:
            pass  # it is raised again in the row's turn, with its place
        if len(batch) == _BATCH_ROWS or characters >= _BATCH_CHARACTERS or count == len(rows):
            encoder.tokens.prepare(requests)
            yield from batch
            batch, requests, characters = [], [], 0
    encoder.tokens.prepare(())


def _check_extremes(rows: Rows, encoder: Encoder, table: TokenTable) -> None:
    """Check a table's extremes against the model, which is no part of a cache entry's name."""
    for index in table.extremes:
        try:
            for text in table[index]:
                encoder.check(text)
        except UsageError as error:
            raise UsageError(f"{rows.place(int(table.row_indices[index]))}: {error}") from error
