"""JSON Lines and JSON. Both are parsed a row at a time."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import STANDARD_COLUMNS, Row, fold_name
from onetrunk.data.sources.decoding import whole_lines
from onetrunk.data.sources.limits import ROW
from onetrunk.data.sources.stores import Spool

_SPACE = re.compile(r"[ \t\n]*")
_WRAPPER = re.compile(r'\{\s*"([^"]*)"\s*:\s*(?=\[)')  # such as {"data": [...]}
_CUT_SHORT = 16  # a fault this near the end of the window may be the window's


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        ((repeated, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} appears twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_json_lines(origin: str, lines: Iterable[str]) -> Spool:
    return Spool(origin, _parsed_lines(origin, lines))


def read_json(origin: str, pieces: Iterator[str]) -> Spool:
    window = _Window(origin, pieces)
    if not window.next_character():
        return Spool(origin, [])
    first_line, _, rest = window.text[window.at :].partition("\n")
    if rest.strip() and _parsed_or_none(first_line) is not None:  # as Dataset.to_json writes
        lines = chain(io.StringIO(window.text), pieces)
        return read_json_lines(origin, whole_lines(origin, lines))
    return Spool(origin, enumerate(_items(window), 1), unit="row")


def _parsed_lines(origin: str, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # where files were joined
        if not line.strip():
            continue
        try:
            yield number, _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{origin}, line {number}: not JSON ({error.msg}, column {error.pos + 1}). "
                'Each line should be one object, such as {"prompt": "..."}. '
                "One list of all rows belongs in a .json file."
            ) from error
        except (ValueError, RecursionError) as error:
            raise _refused(f"{origin}, line {number}", error) from error


def _parsed_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _refused(place: str, error: Exception) -> UsageError:
    cause = ROW.too_deep if isinstance(error, RecursionError) else f"{error}."
    return UsageError(f"{place}: {cause}")


def _items(window: "_Window") -> Iterator[Any]:
    is_wrapped = _enters_wrapper(window)
    if not window.takes("["):
        yield window.value(1)
    elif not window.takes("]"):
        for row in count(1):
            yield window.value(row)
            if window.takes("]"):
                break
            window.expect(",")
    if is_wrapped:
        window.expect("}")
    if window.next_character():
        raise window.fault("Extra data", window.at)


def _enters_wrapper(window: "_Window") -> bool:
    """An object is a lone row, unless all it has is a list that is no standard column."""
    match = _WRAPPER.match(window.text, window.at)
    if not match or fold_name(match[1]) in (*STANDARD_COLUMNS, "conversations"):
        return False
    if len(_parsed_or_none(window.text) or ()) > 1:
        return False
    window.at = match.end()
    return True


class _Window:
    """A stretch of a document that holds the next row whole, if that is within the limit."""

    def __init__(self, origin: str, pieces: Iterator[str]) -> None:
        self.text, self.at = "", 0
        self._origin, self._pieces = origin, pieces
        self._line, self._column = 1, 1  # of the start of the text
        self._reaches_end = False

    def next_character(self) -> str:
        """The next that is not whitespace. Empty at the end of the document."""
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self._reaches_end or len(self.text) - self.at > ROW.characters:
                return self.text[self.at : self.at + 1]
            self._move_on()

    def takes(self, character: str) -> bool:
        is_next = self.next_character() == character
        self.at += is_next
        return is_next

    def expect(self, character: str) -> None:
        if not self.takes(character):
            raise self.fault(f"Expecting {character!r}", self.at)

    def value(self, row: int) -> Any:
        self.next_character()
        try:
            value, self.at = _DECODER.raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            ran_out = "Unterminated" in error.msg or len(self.text) - error.pos < _CUT_SHORT
            if ran_out and not self._reaches_end:
                raise UsageError(f"{self._origin}, row {row}: {ROW.too_long}") from error
            raise self.fault(error.msg, error.pos) from error
        except (ValueError, RecursionError) as error:
            raise _refused(f"{self._origin}, row {row}", error) from error
        return value

    def fault(self, cause: str, at: int) -> UsageError:
        line, column = self._position(at)
        return UsageError(
            f"{self._origin}, line {line}: not JSON ({cause}, column {column}). "
            'The file should be one list of rows, such as [{"prompt": "..."}].'
        )

    def _position(self, at: int) -> tuple[int, int]:
        breaks = self.text.count("\n", 0, at)
        column = at - self.text.rindex("\n", 0, at) if breaks else self._column + at
        return self._line + breaks, column

    def _move_on(self) -> None:
        self._line, self._column = self._position(self.at)
        text = io.StringIO()
        size = text.write(self.text[self.at :])
        for piece in self._pieces:
            size += text.write(piece)
            if size > 2 * ROW.characters:
                break
        else:
            self._reaches_end = True
        self.text, self.at = text.getvalue(), 0
