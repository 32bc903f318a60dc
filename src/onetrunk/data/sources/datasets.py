"""What the `datasets` library loads: hub sets, its own folders, and Parquet."""

import glob
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.data.config import PARQUET_EXPORT, SetConfig
from onetrunk.data.sources.splits import Splits
from onetrunk.data.sources.stores import Listed, Mapped, Store

_FOLDER = "a `datasets` folder"


def splits_of(origin: str, loaded: Any) -> Splits:
    """Return the splits of a DatasetDict, or a Dataset as a lone `train` split."""
    if not isinstance(loaded, Mapping):
        return {"train": partial(Mapped, origin, loaded)}
    return {
        str(name): partial(Mapped, f"{origin}, split {name}", dataset)
        for name, dataset in loaded.items()
    }


def load_set(key: str, source: SetConfig) -> Splits:
    """Load a hub set, or a folder that is laid out like one."""
    import datasets

    is_folder = Path(source.name).is_dir()
    where = _FOLDER if is_folder else "a hub id (there is no such file or folder)"
    load = partial(datasets.load_dataset, source.name, revision=source.revision)
    if source.revision == PARQUET_EXPORT:  # it declares no configs, and has a folder for each
        load = partial(load, data_dir=source.config)
    else:
        load = partial(load, source.config)
    with _explain_failure(key, source.name, where):
        if is_folder:
            cache = Path(
                datasets.config.HF_DATASETS_CACHE, "onetrunk", _hash_folder(Path(source.name))
            )
            load = partial(load, cache_dir=str(cache))
        loaded = load()
        first = next(iter(loaded.values()))
        if first.info.builder_name == "csv":  # pandas has made null of NA, and 7 of 007
            as_text = {name: datasets.Value("string") for name in first.column_names}
            loaded = load(features=datasets.Features(as_text), na_filter=False)
    return splits_of(source.name, loaded)


def declared_files(key: str, source: SetConfig) -> dict[str, list[Path]]:
    """List the files of each split, as a folder's README.md declares them."""
    import datasets

    with _explain_failure(key, source.name, _FOLDER):
        files = datasets.load_dataset_builder(source.name, source.config).config.data_files
    return {str(split): list(map(Path, paths)) for split, paths in files.items()}


def load_saved(key: str, folder: Path) -> Splits:
    import datasets

    with _explain_failure(key, str(folder), "a folder from save_to_disk"):
        return splits_of(str(folder), datasets.load_from_disk(str(folder)))


def load_parquet(key: str, path: Path) -> Store:
    """Map a Parquet file from an uncompressed copy in the `datasets` cache."""
    import datasets
    from pyarrow import parquet

    with _explain_failure(key, str(path), "Parquet"):
        if parquet.read_metadata(path).num_rows == 0:
            return Listed(str(path), [])
        return Mapped(str(path), datasets.Dataset.from_parquet(glob.escape(str(path.absolute()))))


def _hash_folder(folder: Path) -> str:
    """Hash the files' sizes and times, since the cache of `datasets` misses edits to them."""
    files = sorted(path for path in folder.resolve().rglob("*") if path.is_file())
    stamps = [(path, path.stat()) for path in files if ".git" not in path.parts]
    listing = [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stamps]
    return sha256(repr(listing).encode()).hexdigest()[:16]


@contextmanager
def _explain_failure(key: str, name: str, what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # the library raises a dozen unrelated types for a bad source
        is_wrapper = type(error).__name__ == "DatasetGenerationError" and error.__cause__
        reason = " ".join(str(error.__cause__ if is_wrapper else error).strip().splitlines()[:2])
        if reason.startswith("Config name is missing"):
            reason += f". Set {key}.config."
        raise UsageError(f"{key}: cannot load {name!r} as {what}. {reason}") from error
