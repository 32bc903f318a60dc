"""Reading one data file, in the format that its suffix names."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from onetrunk.errors import UsageError
from onetrunk.rows.delimited import read_csv, read_tsv
from onetrunk.rows.json_text import read_json, read_json_lines
from onetrunk.rows.names import FORMATS, format_of
from onetrunk.rows.sets import load_parquet
from onetrunk.rows.stores import Listed, Store


def _read_text(origin: str, lines: Iterable[str]) -> Listed:
    kept = {number: line.rstrip("\r\n") for number, line in enumerate(lines, 1) if line.strip()}
    return Listed(origin, list(kept.values()), list(kept))


_TEXT_READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_tsv,
    ".txt": _read_text,
}


def read_file(key: str, path: Path) -> Store:
    try:
        path.stat()  # a missing file is the first thing to say
        if path.suffix.lower() == ".parquet":
            return load_parquet(key, path)
        if reader := _TEXT_READERS.get(format_of(path)):
            return reader(str(path), _lines(key, path))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{key}: {path} is not a whole gzip file: {error}.") from error
    except OSError as error:
        raise UsageError(f"{key}: cannot read {path}: {error.strerror}.") from error
    raise UsageError(
        f"{key}: cannot tell the format of {path}. Its name should end in one of "
        f"{', '.join(FORMATS)}; all but the last may be followed by .gz."
    )


def _lines(key: str, path: Path) -> Iterator[str]:
    """Lines with their endings as written, which a quoted cell may hold."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    # Bad bytes are let through, so that the message can name their line.
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as lines:
        for number, line in enumerate(lines, 1):
            is_utf16 = number == 1 and "\0" in line
            if is_utf16 or _has_bad_bytes(line):
                raise UsageError(
                    f"{key}: {path} is not UTF-8 text (line {number}). Save it as UTF-8."
                )
            yield line


def _has_bad_bytes(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return True
    return False
