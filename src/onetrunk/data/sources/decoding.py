"""From bytes to lines of text, for data and config files alike."""

import io
import json
import logging
import re
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.data.sources.limits import ROW

logger = logging.getLogger(__name__)

# A byte that is not UTF-8 is read as one of the surrogates DC80 to DCFF.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# In Windows-1252, ß before a quote or an ellipsis happens to be UTF-8 for a letter of N'Ko.
_SHARP_S = re.compile("[A-Za-z][\u07c0-\u07ff]")
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}"  # UTF-8 for Latin letters and punctuation
    rb"|[\x81\x8d\x8f\x90\x9d]"  # bytes that Windows-1252 lacks
    rb"|[\x80-\xff]{4}"  # a run, as other scripts make them
)
_MIXED = "it is damaged, or in a mixed or unknown encoding"
_BYTES_AS_UTF_16 = "\u0a0d"  # a line end in 8 bits, as PowerShell can append it to UTF-16


def decode_text(origin: str, file: Any, longest: int) -> Generator[str, None, None]:
    """A binary file's lines, each ending in \\n. One beyond `longest` comes in pieces."""
    encoding = json.detect_encoding(file.peek(4)[:4])  # by a byte-order mark, or by zero bytes
    is_legacy = None if encoding == "utf-8" else False  # until a line that is not ASCII tells
    number, first = 1, 1
    with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
        try:
            for line in iter(partial(text.readline, longest + 1), ""):
                if "\0" in line:
                    raise _unreadable(origin, number, "it holds a zero byte, which text does not")
                if not line.isascii():
                    if is_legacy is None:
                        is_legacy = bool(_STRAY_BYTE.search(line) or _SHARP_S.search(line))
                        first = number
                    if is_legacy:
                        line = _as_western(origin, line, number, first)
                    elif _STRAY_BYTE.search(line) or (
                        "16" in encoding and _BYTES_AS_UTF_16 in line
                    ):
                        raise _unreadable(origin, number, _MIXED)
                    line = line.removeprefix("\ufeff")  # where files were joined
                yield line
                number += line.endswith("\n")
        except UnicodeError as error:
            raise _unreadable(
                origin, number, f"its {encoding} breaks here or soon after"
            ) from error
    if is_legacy:
        logger.warning(f"{origin}: read as Windows-1252, since line {first} is not UTF-8.")


def whole_lines(origin: str, pieces: Iterable[str]) -> Iterator[str]:
    longest = ROW.characters
    for number, line in enumerate(pieces, 1):
        if len(line) > longest and not line.endswith("\n"):
            raise UsageError(f"{origin}, line {number}: {ROW.too_long}")
        yield line


def _as_western(origin: str, line: str, number: int, first: int) -> str:
    raw = line.encode(errors="surrogateescape")
    if _NOT_WESTERN.search(raw):
        raise _unreadable(origin, first, f"{_MIXED}, as line {number} is not Windows-1252")
    return raw.decode("cp1252")


def _unreadable(origin: str, number: int, cause: str) -> UsageError:
    return UsageError(f"{origin}, line {number}: not UTF-8 text: {cause}. Save the file as UTF-8.")
