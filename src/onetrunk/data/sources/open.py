"""From what the config names to its splits."""

from collections.abc import Container
from functools import partial
from pathlib import Path

from onetrunk.core.errors import UsageError
from onetrunk.data.config import LoaderConfig, SetConfig, Source, is_dataset
from onetrunk.data.sources.datasets import load_saved, load_set, splits_of
from onetrunk.data.sources.files import read_file
from onetrunk.data.sources.folders import (
    declared_splits,
    declares_configs,
    is_saved_dataset,
    plain_splits,
)
from onetrunk.data.sources.names import looks_like_hub_id
from onetrunk.data.sources.splits import Splits
from onetrunk.data.sources.stores import Listed
from onetrunk.data.sources.user_code import load_splits


def open_source(
    key: str, source: Source, known: Container[str], held_out: bool
) -> tuple[Splits, str | None]:
    """Return a source's splits, unread, and the split that it asks for, if any."""
    if isinstance(source, LoaderConfig):
        return load_splits(key, source, held_out)
    if isinstance(source, str):
        source = SetConfig(name=source)
    if isinstance(source, SetConfig):
        try:
            return _open_named(key, source, known), source.split
        except OSError as error:
            raise UsageError(f"{key}: cannot read {source.name}: {error.strerror}.") from error
    if is_dataset(source):
        return splits_of(key, source), None
    return {"train": partial(Listed, key, list(source))}, None


def describe(source: Source) -> str:
    if isinstance(source, LoaderConfig):
        return f"what {source.default_name} returned"
    if isinstance(source, SetConfig):
        return source.name if source.split is None else f"{source.split} of {source.name}"
    if isinstance(source, str):
        return source
    return "the dataset" if is_dataset(source) else "the list"


def _open_named(key: str, source: SetConfig, known: Container[str]) -> Splits:
    path = Path(source.name)
    if not path.exists() and looks_like_hub_id(source.name):
        return load_set(key, source)
    path.stat()  # a missing path is reported before its options
    if not path.is_dir():
        _refuse(key, source, "a single file", "config", "split", "revision")
        return {"train": partial(read_file, key, path, known)}
    _refuse(key, source, "a local folder", "revision")
    is_saved = is_saved_dataset(path)
    if not is_saved and declares_configs(path):
        return declared_splits(key, source, known)
    _refuse(key, source, "a folder without configs in a README.md", "config")
    return load_saved(key, path) if is_saved else plain_splits(key, path, known)


def _refuse(key: str, source: SetConfig, what: str, *options: str) -> None:
    for option in options:
        if getattr(source, option) is not None:
            raise UsageError(
                f"{key}.{option} does not apply to {source.name}, which is {what}. Remove it."
            )
