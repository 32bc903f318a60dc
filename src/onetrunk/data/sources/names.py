"""Telling from its name what a source is."""

import re
from difflib import get_close_matches
from pathlib import PurePath

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
_OTHER_FILES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".arrow", ".xls", ".xlsx", ".pkl")
# Given one of these names, `load_dataset` would read the working directory.
_LOADERS = ("json", "csv", "text", "parquet", "arrow", "pandas", "xml")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def format_of(path: PurePath) -> str:
    """Return the suffix that says how a file is read, whether or not it is compressed."""
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def looks_like_hub_id(text: str) -> bool:
    """Tell whether a name that leads to no file or folder may be asked of the hub."""
    if not _HUB_ID.fullmatch(text) or text in _LOADERS:
        return False
    suffix = PurePath(text).suffix.lower()
    if "/" not in text and suffix[1:].isalpha():
        return False
    is_mistyped = get_close_matches(suffix, FORMATS, cutoff=0.75)
    return not is_mistyped and suffix not in _OTHER_FILES
