"""Telling from its name what a source is."""

import re
from difflib import get_close_matches
from pathlib import Path, PurePath

TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
FORMATS = (*TEXT_FORMATS, ".xlsx", ".parquet")
COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz")
_UNREADABLE = (".zip", ".tar", ".tgz", ".7z", ".lz4", ".arrow", ".feather", ".xls", ".ods", ".pkl")
# Given one of these names, `load_dataset` would read the working directory.
_LOADERS = ("json", "csv", "text", "parquet", "arrow", "pandas", "xml")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def unpacked_name(path: PurePath) -> PurePath:
    return PurePath(path.stem if path.suffix.lower() in COMPRESSIONS else path.name)


def format_of(path: PurePath) -> str:
    """Return the suffix that says how a file is read, whether or not it is compressed."""
    return unpacked_name(path).suffix.lower()


def has_data_suffix(name: str) -> bool:
    """Tell whether a name is that of a data file, even of a kind that cannot be read."""
    return name.lower().endswith((*FORMATS, *COMPRESSIONS, *_UNREADABLE))


def is_glob(name: str) -> bool:
    return any(mark in name for mark in "*?[") and not Path(name).exists()


def looks_like_hub_id(text: str) -> bool:
    """Tell whether a name that leads to no file or folder may be asked of the hub."""
    if not _HUB_ID.fullmatch(text) or text in _LOADERS or has_data_suffix(text):
        return False
    suffix = PurePath(text).suffix.lower()
    if "/" not in text and suffix[1:].isalpha():
        return False
    return not get_close_matches(suffix, FORMATS, cutoff=0.75)
