"""From what the config names to its splits."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from onetrunk.core.errors import UsageError
from onetrunk.data.config import LoaderConfig, SetConfig, Source, is_dataset
from onetrunk.data.sources import datasets
from onetrunk.data.sources.files import read_file, read_files
from onetrunk.data.sources.folders import check_shards, open_folder
from onetrunk.data.sources.names import FORMATS, format_of, looks_like_hub_id
from onetrunk.data.sources.rules import Rules
from onetrunk.data.sources.splits import WHOLE, Splits
from onetrunk.data.sources.stores import Listed, Store
from onetrunk.data.sources.user_code import load_splits
from onetrunk.data.sources.workbooks import lone_sheet_as_whole, open_sheets

_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


def open_source(source: Source, held_out: bool, rules: Rules) -> tuple[Splits, str | None]:
    """Return a source's splits, unread, and the split that it asks for, if any."""
    key = rules.key
    if isinstance(source, LoaderConfig):
        return load_splits(key, source, held_out)
    if isinstance(source, SetConfig):
        try:
            return _open_named(source, rules), source.split
        except OSError as error:
            name = error.filename or source.name
            raise UsageError(f"{key}: cannot read {name}: {error.strerror}.") from error
    if is_dataset(source):
        return datasets.splits_of(key, source), None
    return {WHOLE: partial(Listed, key, list(source))}, None


def describe(source: Source) -> str:
    if isinstance(source, LoaderConfig):
        return f"what {source.default_name} returned"
    if isinstance(source, SetConfig):
        return source.name if source.split is None else f"{source.split} of {source.name}"
    return "the dataset" if is_dataset(source) else "the list"


def _open_named(source: SetConfig, rules: Rules) -> Splits:
    path, key = Path(source.name), rules.key
    if not path.exists() and looks_like_hub_id(source.name):
        loaded = datasets.load_set(key, source)
        files = {} if rules.is_version_1 else datasets.list_hub_text_files(key, source, loaded)
        own = _open_declared(files, replace(rules, run_encoding=None))
        return own or datasets.splits_of(source.name, loaded)
    path.stat()  # a missing path is reported before its options
    if path.suffix.lower() == ".xlsx":
        _refuse(key, source, "a workbook", "config", "revision")
        rules.claim(path)
        sheets = open_sheets(path, rules)
        return sheets if source.split in sheets else lone_sheet_as_whole(sheets)
    if not path.is_dir():
        _refuse(key, source, "a single file", "config", "split", "revision")
        return {WHOLE: partial(read_file, path, rules)}
    _refuse(key, source, "a local folder", "revision")
    if not _is_saved_dataset(path) and _declares_configs(path):
        own = _open_declared(datasets.list_declared_files(key, source), rules)
        return own or datasets.splits_of(source.name, datasets.load_set(key, source))
    _refuse(key, source, "a folder without configs in a README.md", "config")
    if _is_saved_dataset(path):
        return _open_saved(path, rules)
    return open_folder(path, source.split is not None, rules)


def _open_saved(folder: Path, rules: Rules) -> Splits:
    splits = datasets.load_saved(rules.key, folder)

    def open_split(name: str) -> Store:
        rules.claim(folder / name)
        return splits[name]()

    return {name: partial(open_split, name) for name in splits}


def _open_declared(files: datasets.SplitFiles, rules: Rules) -> Splits:
    """Read a set's files as if by their paths, since `datasets` guesses at the types of values."""

    def open_split(paths: list[Path]) -> Store:
        check_shards([path for path in paths if "-of-" in path.name], rules)
        return read_files(paths, rules)

    formats = {format_of(path) for paths in files.values() for path in paths}
    if not formats.issubset((".csv", ".tsv") if rules.is_version_1 else FORMATS):
        return {}
    return {name: partial(open_split, paths) for name, paths in files.items()}


def _is_saved_dataset(folder: Path) -> bool:
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def _declares_configs(folder: Path) -> bool:
    """Tell whether a README.md says which files make up each config and split, as on the hub."""
    card = folder / "README.md"
    text = card.read_text("utf-8-sig", errors="replace") if card.is_file() else ""
    front = _FRONT_MATTER.match(text)
    return front is not None and re.search("^configs:", front[1], re.MULTILINE) is not None


def _refuse(key: str, source: SetConfig, what: str, *options: str) -> None:
    for option in options:
        if getattr(source, option) is not None:
            raise UsageError(
                f"{key}.{option} does not apply to {source.name}, which is {what}. Remove it."
            )
