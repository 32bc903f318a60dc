"""From bytes to lines of text, for data and config files alike."""

import io
import json
import logging
import re
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any

from onetrunk.errors import UsageError
from onetrunk.rows.limits import ROW

logger = logging.getLogger(__name__)

# A byte that is not UTF-8 is read as one of the surrogates DC80 to DCFF.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# Real UTF-8, a byte that Windows-1252 lacks, or a run of bytes as other scripts make them.
_NOT_WESTERN = re.compile("[^\0-\x7f\udc80-\udcff]|[\udc81\udc8d\udc8f\udc90\udc9d]|[^\0-\x7f]{4}")


def decoded(origin: str, file: Any, longest: int) -> Generator[str, None, None]:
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
                        is_legacy, first = _has_stray_bytes(line), number
                    if _NOT_WESTERN.search(line) if is_legacy else _has_stray_bytes(line):
                        cause = "it is damaged, or in a mixed or unknown encoding"
                        raise _unreadable(origin, first if is_legacy else number, cause)
                    if is_legacy:
                        line = line.encode(errors="surrogateescape").decode("cp1252")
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


def _has_stray_bytes(line: str) -> bool:
    return _STRAY_BYTE.search(line) is not None


def _unreadable(origin: str, number: int, cause: str) -> UsageError:
    return UsageError(f"{origin}, line {number}: not UTF-8 text: {cause}. Save the file as UTF-8.")
