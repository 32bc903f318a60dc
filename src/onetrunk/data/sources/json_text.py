"""JSON Lines and JSON."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import STANDARD_COLUMNS, Row, fold_name
from onetrunk.data.sources.limits import ROW
from onetrunk.data.sources.rules import Rules
from onetrunk.data.sources.stores import Spool

_ADVICE = (
    'A .jsonl file has one row on each line, such as {"prompt": "..."}. A .json file may be one '
    "list of rows."
)


class WrittenNumber(float):
    """A number that becomes the text that its file has, such as `19.90`."""

    text: str

    def __repr__(self) -> str:
        return self.text


def read_json_lines(origin: str, lines: Iterable[str], rules: Rules) -> Spool:
    decoder = _make_decoder(rules)
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    return Spool(origin, ((at, _decode(decoder, line, origin, at)) for at, line in filled))


def read_json(origin: str, pieces: Iterator[str], rules: Rules) -> Spool:
    head = [*_up_to_filled(pieces), *_up_to_filled(pieces)]
    filled = [piece for piece in head if piece.strip()]
    if not filled or (len(filled) == 2 and _is_json(filled[0])):  # as Dataset.to_json writes
        return read_json_lines(origin, ROW.check_lines(origin, chain(head, pieces)), rules)
    document = _decode(_make_decoder(rules), "".join(chain(head, pieces)), origin)
    return Spool(origin, enumerate(_find_rows(document), 1), unit="row")


def _up_to_filled(pieces: Iterator[str]) -> Iterator[str]:
    for piece in pieces:
        yield piece
        if piece.strip():
            return


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


def _find_rows(document: Any) -> list[Any]:
    """Return a document's list. An object is a lone row, unless it only wraps a list."""
    if isinstance(document, dict) and len(document) == 1:
        ((name, value),) = document.items()
        if isinstance(value, list) and fold_name(name) not in (*STANDARD_COLUMNS, "conversations"):
            return value
    return document if isinstance(document, list) else [document]


def _decode(decoder: json.JSONDecoder, text: str, origin: str, line: int | None = None) -> Any:
    """Decode one line, or without its number a whole document."""
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        line, column = (line, error.pos + 1) if line else (error.lineno, error.colno)
        cause = f"not JSON ({error.msg}, column {column}). {_ADVICE}"
    except RecursionError:
        cause = ROW.too_deep
    except ValueError as error:
        cause = f"{error}."
    raise UsageError(f"{origin}, line {line}: {cause}" if line else f"{origin}: {cause}")


def _make_decoder(rules: Rules) -> json.JSONDecoder:
    parse_float = None if rules.is_version_1 else _parse_float
    return json.JSONDecoder(object_pairs_hook=_refuse_repeats, parse_float=parse_float)


def _parse_float(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    written = WrittenNumber(number)
    written.text = text
    return written


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        ((repeated, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} appears twice in {row!r:.80}")
    return row
