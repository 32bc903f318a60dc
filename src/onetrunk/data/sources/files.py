"""Reading one data file, in the format that its suffix names."""

import gzip
import zlib
from collections.abc import Container, Iterator
from pathlib import Path

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import fold_name
from onetrunk.data.sources.datasets import load_parquet
from onetrunk.data.sources.decoding import decode_text, whole_lines
from onetrunk.data.sources.delimited import read_table
from onetrunk.data.sources.json_text import read_json, read_json_lines
from onetrunk.data.sources.limits import ROW
from onetrunk.data.sources.names import FORMATS, format_of
from onetrunk.data.sources.stores import Spool, Store

# Text packs about 4 to 1, and one byte over and over about 1,000 to 1.
_MOST_PACKED = 500
_ALWAYS_UNPACKED = 4_000_000  # bytes


def read_file(key: str, path: Path, known: Container[str]) -> Store:
    """`known` holds the folded names of the columns by which a table's header is found."""
    suffix = format_of(path)
    try:
        path.stat()  # a missing file is the first thing to say
        if path.suffix.lower() == ".parquet":
            return load_parquet(key, path)
        if suffix in FORMATS and suffix != ".parquet":
            return _read_text(str(path), suffix, _pieces(path), known)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{key}: {path} is not a whole gzip file: {error}.") from error
    except OSError as error:
        raise UsageError(f"{key}: cannot read {path}: {error.strerror}.") from error
    raise UsageError(
        f"{key}: cannot tell the format of {path}. Its name should end in one of "
        f"{', '.join(FORMATS)}; all but the last may be followed by .gz."
    )


def _read_text(origin: str, suffix: str, pieces: Iterator[str], known: Container[str]) -> Store:
    if suffix == ".json":
        return read_json(origin, pieces)
    lines = whole_lines(origin, pieces)
    if suffix in (".csv", ".tsv"):
        return read_table(origin, lines, "," if suffix == ".csv" else "\t", known)
    if suffix == ".txt":
        return Spool(origin, _filled_lines(origin, lines, known))
    return read_json_lines(origin, lines)


def _filled_lines(
    origin: str, lines: Iterator[str], known: Container[str]
) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, 1):
        if (
            number == 1
            and "\t" in line
            and any(fold_name(name) in known for name in line.split("\t"))
        ):
            raise UsageError(
                f"{origin}, line 1: this is the header of a table, and each line of a .txt file "
                "is one text. Rename the file to .tsv."
            )
        if line.strip():
            yield number, line.removesuffix("\n")


def _pieces(path: Path) -> Iterator[str]:
    is_packed = path.suffix.lower() == ".gz"
    if is_packed:
        _refuse_bomb(path)
    with gzip.open(path) if is_packed else path.open("rb") as file:
        yield from decode_text(str(path), file, ROW.characters)


def _refuse_bomb(path: Path) -> None:
    """In a pass of its own, since unpacking is far quicker than parsing many short lines."""
    with path.open("rb") as packed, gzip.open(packed) as unpacked:
        while unpacked.read(2**20):
            if unpacked.tell() > max(_ALWAYS_UNPACKED, _MOST_PACKED * packed.tell()):
                raise UsageError(
                    f"{path} unpacks to more than the limit of {_MOST_PACKED} times its size. "
                    "If that is right, unpack it first."
                )
