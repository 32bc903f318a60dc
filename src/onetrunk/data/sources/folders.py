"""Finding the splits in a folder of data files."""

import re
from collections.abc import Container
from functools import partial
from pathlib import Path

from onetrunk.core.errors import UsageError
from onetrunk.data.config import SetConfig
from onetrunk.data.sources.datasets import declared_files, load_set
from onetrunk.data.sources.files import read_file
from onetrunk.data.sources.names import FORMATS, format_of
from onetrunk.data.sources.splits import USUAL_SPLITS, Splits
from onetrunk.data.sources.stores import Store, concat_stores

_SHARD = re.compile(r"[-_.]\d+(-of-\d+(-[0-9a-f]+)?)?$")
_NOT_DATA = re.compile(r"[._]|(readme|licen[cs]e|notice|dataset_infos?)(\.|$)", re.IGNORECASE)
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


def is_saved_dataset(folder: Path) -> bool:
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def declares_configs(folder: Path) -> bool:
    """Whether its README.md says which files make up each config and split, as on the hub."""
    card = folder / "README.md"
    text = card.read_text("utf-8-sig", errors="replace") if card.is_file() else ""
    front = _FRONT_MATTER.match(text)
    return front is not None and re.search("^configs:", front[1], re.MULTILINE) is not None


def declared_splits(key: str, source: SetConfig, known: Container[str]) -> Splits:
    files = declared_files(key, source)
    formats = {format_of(path) for paths in files.values() for path in paths}
    if formats <= {".csv", ".tsv"}:  # `datasets` would guess at the types of the cells
        return {name: partial(_read_all, key, paths, known) for name, paths in files.items()}
    return load_set(key, source)


def plain_splits(key: str, folder: Path, known: Container[str]) -> Splits:
    """A split is a file, the numbered shards of one, or a subfolder such as `train/`."""
    files: dict[str, list[Path]] = {}
    for path in _data_files(folder) + _data_files(folder / "data"):
        files.setdefault(_SHARD.sub("", _stem(path)), []).append(path)
    splits: Splits = {
        name: partial(_read_shards, key, paths, known) for name, paths in files.items()
    }
    for name in USUAL_SPLITS:
        if name not in splits and (paths := _data_files(folder / name)):
            splits[name] = partial(_read_all, key, paths, known)
    if not splits:
        raise UsageError(
            f"{key}: the folder {folder} has no data files, such as train.jsonl. "
            f"Their names should end in one of {', '.join(FORMATS)}."
        )
    return splits


def _data_files(folder: Path) -> list[Path]:
    paths = folder.iterdir() if folder.is_dir() else []
    found = [path for path in paths if format_of(path) in FORMATS and not path.is_dir()]
    # By length first, so that shard 10 follows shard 9.
    found.sort(key=lambda path: (len(path.name), path.name))
    return [path for path in found if not _NOT_DATA.match(path.name)]


def _stem(path: Path) -> str:
    return path.name[: path.name.lower().rindex(format_of(path))]


def _read_shards(key: str, paths: list[Path], known: Container[str]) -> Store:
    stems = {_stem(path) for path in paths}
    are_shards = len(stems) == len(paths) and all(map(_SHARD.search, stems))
    if len(paths) > 1 and not are_shards:
        raise UsageError(
            f"{key}: {' and '.join(map(str, paths[:3]))} could each be the split. "
            "Name the file instead of the folder."
        )
    return _read_all(key, paths, known)


def _read_all(key: str, paths: list[Path], known: Container[str]) -> Store:
    stores = [read_file(key, path, known) for path in paths]
    return concat_stores([(store, range(len(store))) for store in stores])
