"""What the `datasets` library loads: hub sets, its own folders, and Parquet."""

import glob
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.files import checksum
from onetrunk.data.config import PARQUET_EXPORT, SetConfig
from onetrunk.data.sources.splits import WHOLE, Splits
from onetrunk.data.sources.stores import Listed, Mapped, Store

logger = logging.getLogger(__name__)

SplitFiles = dict[str, list[Path]]

_FOLDER, _HUB_ID = "a `datasets` folder", "a hub id (there is no such file or folder)"
# With one of these options, a README.md makes other rows of a file than the file gives alone.
_RESHAPING = ("field", "names", "column_names", "skiprows", "usecols")


def splits_of(origin: str, loaded: Any) -> Splits:
    """Return the splits of a DatasetDict, or a Dataset as a whole."""
    if not isinstance(loaded, Mapping):
        return {WHOLE: partial(Mapped, origin, loaded)}
    return {
        str(name): partial(Mapped, f"{origin}, split {name}", dataset)
        for name, dataset in loaded.items()
    }


def load_set(key: str, source: SetConfig) -> Any:
    """Load a hub set, or a folder that is laid out like one, as a DatasetDict."""
    import datasets

    load = _bind(datasets.load_dataset, source)
    if Path(source.name).is_dir():
        with explain_failure(key, source.name, _FOLDER), _uncached() as cache:
            return _with_text_cells(partial(load, cache_dir=cache))
    with explain_failure(key, source.name, _HUB_ID):
        if not _is_intact(loaded := _with_text_cells(load)):
            logger.warning(f"{key}: the cached copy of {source.name} is damaged, and is made anew.")
            _is_intact(loaded := _with_text_cells(partial(load, download_mode="force_redownload")))
        return loaded


def list_declared_files(key: str, source: SetConfig, anew: bool = False) -> SplitFiles:
    """List each split's files on this machine, or none if they do not give the rows alone."""
    import datasets

    with explain_failure(key, source.name, _FOLDER if Path(source.name).is_dir() else _HUB_ID):
        config = _bind(datasets.load_dataset_builder, source)().config
        is_by_line = getattr(config, "sample_by", "line") == "line"
        if not is_by_line or any(getattr(config, option, None) for option in _RESHAPING):
            return {}
        options = datasets.DownloadConfig(force_download=anew)
        fetch = datasets.DownloadManager(download_config=options).download
        named = (config.data_files or {}).items()
        return {str(split): list(map(Path, fetch(list(files)))) for split, files in named}


def list_hub_text_files(key: str, source: SetConfig, loaded: Any) -> SplitFiles:
    """List the text files that a hub set was made of. The list is kept, to check them by."""
    first = next(iter(loaded.values()))
    if first.info.builder_name not in ("json", "csv", "text") or not first.cache_files:
        return {}
    listing = Path(first.cache_files[0]["filename"]).with_name("onetrunk-files.json")
    with suppress(OSError, ValueError):
        kept = json.loads(listing.read_bytes())
        files = {split: list(map(Path, sums)) for split, sums in kept.items()}
        if _list_checksums(files) == kept:
            return files
    if files := list_declared_files(key, source, anew=listing.exists()):
        with suppress(OSError):  # the cache may be another user's
            listing.write_text(json.dumps(_list_checksums(files)))
    return files


def _list_checksums(files: SplitFiles) -> dict[str, dict[str, str]]:
    return {split: {str(one): checksum(one) for one in paths} for split, paths in files.items()}


def load_saved(key: str, folder: Path) -> Splits:
    import datasets

    with explain_failure(key, str(folder), "a folder from save_to_disk"):
        return splits_of(str(folder), datasets.load_from_disk(str(folder)))


def load_parquet(key: str, path: Path) -> Store:
    """Map a Parquet file from an uncompressed copy."""
    import datasets
    from pyarrow import parquet

    with explain_failure(key, str(path), "Parquet"), _uncached() as cache:
        if parquet.read_metadata(path).num_rows == 0:
            return Listed(str(path), [])
        pattern = glob.escape(str(path.absolute()))
        return Mapped(str(path), datasets.Dataset.from_parquet(pattern, cache_dir=cache))


def _uncached() -> TemporaryDirectory[str]:
    """Give `datasets` a cache that no later run reads. What is mapped from it outlives it."""
    return TemporaryDirectory(prefix="onetrunk-", ignore_cleanup_errors=True)


def _bind(function: Callable[..., Any], source: SetConfig) -> Callable[..., Any]:
    if source.revision == PARQUET_EXPORT:  # it declares no configs, and has a folder for each
        return partial(function, source.name, data_dir=source.config, revision=source.revision)
    return partial(function, source.name, source.config, revision=source.revision)


def _with_text_cells(load: Callable[..., Any]) -> Any:
    import datasets

    first = next(iter((loaded := load()).values()))
    if first.info.builder_name != "csv":
        return loaded
    as_text = {name: datasets.Value("string") for name in first.column_names}
    return load(features=datasets.Features(as_text), na_filter=False)  # else 007 is 7, and NA null


def _is_intact(loaded: Any) -> bool:
    """Compare a set's cached files with their checksums, which are noted at first sight."""
    for entry in (entry for split in loaded.values() for entry in split.cache_files):
        found, note = checksum(Path(entry["filename"])), Path(f"{entry['filename']}.xxh3")
        with suppress(OSError):  # the cache may be another user's
            if not note.exists():
                note.write_text(found)
            elif note.read_text() not in (found, ""):  # another process may be writing it
                return False
    return True


@contextmanager
def explain_failure(key: str, name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, UsageError):
        raise
    except Exception as error:  # a library raises a dozen unrelated types for a bad source
        is_wrapper = type(error).__name__ == "DatasetGenerationError" and error.__cause__
        reason = " ".join(str(error.__cause__ if is_wrapper else error).strip().splitlines()[:2])
        if reason.startswith("Config name is missing"):
            reason += f". Set {key}.config."
        raise UsageError(f"{key}: cannot load {name!r} as {what}. {reason}") from error
