"""From bytes to lines of text, for data and config files alike."""

import codecs
import io
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from onetrunk.core.errors import UsageError

# Bytes that cannot be decoded become a zero, which no text holds, so that their line is known.
_AS_ZERO = "onetrunk-zero"
codecs.register_error(_AS_ZERO, lambda error: ("\0", error.end))
_BYTES_AS_UTF_16 = "\u0a0d"  # no character, but an 8-bit line end that was appended to UTF-16


def marked_encoding(file: Any) -> str | None:
    """Return the encoding that a file's byte-order mark gives, if it has one."""
    marked = json.detect_encoding(file.peek(4)[:4])
    return None if marked == "utf-8" else marked


def decode_lines(
    origin: str, file: Any, longest: int, remedy: str, encoding: str | None = None
) -> Iterator[str]:
    """Yield a binary file's lines, each ending in \\n. One beyond `longest` comes in pieces.

    A byte-order mark outranks `encoding`, which is UTF-8 by default.
    """
    encoding = marked_encoding(file) or encoding or "utf-8"
    number = 1
    with io.TextIOWrapper(file, encoding, _AS_ZERO) as text:
        for line in iter(partial(text.readline, longest + 1), ""):
            if "\0" in line or _BYTES_AS_UTF_16 in line:
                name = encoding.upper().removesuffix("-SIG")
                raise UsageError(f"{origin}, line {number}: not {name} text. {remedy}")
            yield line.removeprefix("\ufeff")  # where files were joined
            number += line.endswith("\n")
