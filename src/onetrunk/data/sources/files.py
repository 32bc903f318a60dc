"""Reading one data file, in the format that its suffix names."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import fold_name
from onetrunk.data.sources.datasets import load_parquet
from onetrunk.data.sources.decoding import decode_lines, marked_encoding
from onetrunk.data.sources.delimited import read_delimited
from onetrunk.data.sources.json_text import read_json, read_json_lines
from onetrunk.data.sources.limits import ROW, check_unpacked_size
from onetrunk.data.sources.names import COMPRESSIONS, FORMATS, TEXT_FORMATS, format_of
from onetrunk.data.sources.rules import Rules
from onetrunk.data.sources.stores import Joined, Spool, Store
from onetrunk.data.sources.workbooks import read_only_sheet

_OWN_ENCODING = "the source's own `encoding`, as in {name: FILE, encoding: cp1252}"
_ENCODING_REMEDY = (
    "Save it as UTF-8, or name its encoding, such as cp1252 for Western Europe: in data.encoding "
    f"if it is the run's only file, and otherwise in {_OWN_ENCODING}."
)
_JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\s*\[\s*"[^"]*"\s*[,\]]')
_PLAIN_NAMES = re.compile(r'"?[^\W\d]\w*"?([,;\t|]"?[^\W\d]\w*"?)+\s*')


def read_files(paths: Iterable[Path], rules: Rules) -> Store:
    return Joined.of([read_file(path, rules) for path in paths])


def read_file(path: Path, rules: Rules) -> Store:
    try:
        path.stat()  # a missing file is the first thing to say
        rules.claim(path)
        if path.suffix.lower() == ".parquet":
            return load_parquet(rules.key, path)
        if path.suffix.lower() == ".xlsx":
            return read_only_sheet(path, rules)
        if format_of(path) in TEXT_FORMATS:
            return _read_text(path, rules)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is not a whole {path.suffix} file: {error}"
        raise UsageError(f"{rules.key}: cannot read {path}: {cause}.") from error
    raise UsageError(
        f"{rules.key}: cannot tell the format of {path}. Its name should end in one of "
        f"{', '.join(FORMATS)}. Text may be compressed as {', '.join(COMPRESSIONS)}."
    )


def _open_zstandard(path: Path) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


_UNPACKERS: dict[str, Callable[[Path], Any]] = dict(
    zip(COMPRESSIONS, (gzip.open, _open_zstandard, bz2.open, lzma.open), strict=True)
)


def _read_text(path: Path, rules: Rules) -> Store:
    origin, suffix = str(path), format_of(path)
    unpack = _UNPACKERS.get(path.suffix.lower())
    if unpack:  # a pass of its own, since unpacking is far quicker than parsing many short lines
        with unpack(path) as file:
            size = 0
            while block := file.read(2**20):
                check_unpacked_size(path, size := size + len(block))
    with unpack(path) if unpack else path.open("rb") as file:
        own = marked_encoding(file) or rules.encoding
        encoding = own or rules.run_encoding
        pieces = decode_lines(origin, file, ROW.characters, _ENCODING_REMEDY, encoding)
        if encoding != own and not rules.is_version_1:  # a resumed run's rows are compared
            pieces = _recode_one_file(path.resolve(), pieces, rules)
        if suffix == ".json":
            return read_json(origin, pieces, rules)
        lines = ROW.check_lines(origin, pieces)
        if suffix in (".csv", ".tsv"):
            return read_delimited(origin, lines, "," if suffix == ".csv" else "\t", rules)
        if suffix == ".txt":
            return _read_plain_lines(origin, lines, rules)
        return read_json_lines(origin, lines, rules)


def _recode_one_file(path: Path, pieces: Iterable[str], rules: Rules) -> Iterator[str]:
    """Refuse a second file whose text depends on data.encoding, which could garble either."""
    for piece in pieces:
        if not piece.isascii():
            if others := rules.recoded - {path}:
                raise UsageError(
                    f"data.encoding would decode both {others.pop()} and {path}, whose encodings "
                    f"may differ. In its place, give each that is not UTF-8 {_OWN_ENCODING}."
                )
            rules.recoded.add(path)
        yield piece


def _read_plain_lines(origin: str, lines: Iterable[str], rules: Rules) -> Store:
    filled = ((at, line.removesuffix("\n")) for at, line in enumerate(lines, 1) if line.strip())
    head = list(islice(filled, 3))
    if suffix := _true_suffix([line for _, line in head], rules):
        rules.refuse(
            f"{origin}, line {head[0][0]}: each line of a .txt file is one text, and this looks "
            f"like something else. Rename the file to {suffix}, or write its texts as JSON Lines."
        )
    return Spool(origin, chain(head, filled))


def _true_suffix(head: list[str], rules: Rules) -> str | None:
    """Name the format that the first lines of a .txt file show, unless they are plain text."""
    if _JSON_OPENING.match("\n".join(head)):
        return ".json"
    if len(head) < 2:
        return None
    for separator in "\t,;|":
        names = head[0].split(separator)
        names_column = any(fold_name(name.strip(' "')) in rules.known for name in names)
        if head[1].count(separator) >= len(names) - 1 and (
            names_column or (len(names) > 1 and _PLAIN_NAMES.fullmatch(head[0]))
        ):
            return ".tsv" if "\t" in head[0] else ".csv"
    return None
