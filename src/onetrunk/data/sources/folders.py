"""Finding the files of a folder's splits, or of a glob: all of them, and each once."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from onetrunk.core.errors import UsageError
from onetrunk.core.files import RUNS
from onetrunk.data.sources.files import read_files
from onetrunk.data.sources.names import FORMATS, format_of, has_data_suffix, unpacked_name
from onetrunk.data.sources.rules import Rules
from onetrunk.data.sources.splits import HELD_OUT_SPLITS, USUAL_SPLITS, Splits, splits_named_in
from onetrunk.data.sources.stores import Store

_SHARD = re.compile(r"(?:[-_.]|(?<=part)|(?<=shard))(\d+)(?:-of-(\d+)(?:-[0-9a-f]+)?)?$")
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|notice|dataset_infos?)(\.|$)", re.IGNORECASE)
_VERSION_1_FILE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|parquet)(\.gz)?$", re.IGNORECASE)
_REMEDY = "Name the files to read, in a list or by a glob."


def open_folder(folder: Path, is_split_named: bool, rules: Rules) -> Splits:
    """Return a folder's splits. Each is a file, the numbered shards of one, or a subfolder."""
    entries = [*_list(folder), *_list(folder / "data")]
    if rules.is_version_1:
        groups = _group_as_version_1(folder, entries)
    else:
        groups = defaultdict(list)
        for path in entries:
            if not path.is_dir():
                groups[_SHARD.sub("", _stem(path))].append(path)
            elif path.name not in ("data", RUNS) and any(_walk(path)):
                groups[path.name].append(path)
    if not groups:
        raise UsageError(
            f"{rules.key}: the folder {folder} has no data files, such as train.jsonl. "
            f"Their names should end in one of {', '.join(FORMATS)}."
        )

    def open_split(name: str) -> Store:
        if rules.is_version_1:
            return read_files(groups[name], rules)
        paths = groups[name]
        if name.lower() in USUAL_SPLITS and not is_split_named:  # train_2nd may belong to train
            kin = (other for other in groups if splits_named_in(other) == {name.lower()})
            paths = [path for other in kin for path in groups[other]]
        return read_files(_files_of_split(name, paths, rules), rules)

    return {name: partial(open_split, name) for name in groups}


def match_glob(pattern: str) -> list[Path]:
    root = _root_of(pattern)
    rest = str(Path(pattern).relative_to(root))
    found = glob.glob(rest, root_dir=root, recursive=True)  # noqa: PTH207 (it skips hidden folders)
    return sorted((root / name for name in found), key=_in_counting_order)


def expand_glob(pattern: str, held_out: bool, rules: Rules) -> list[Path]:
    """List a glob's data files, and check them as those of a folder's split."""
    matches = match_glob(pattern)
    if "**" not in pattern and (folders := [path for path in matches if path.is_dir()]):
        raise UsageError(f"{rules.key}: {pattern} matches the folder {folders[0]}. {_REMEDY}")
    paths = [path for path in matches if _is_data(path) and not path.is_dir()]
    if not paths:
        raise UsageError(f"{rules.key}: no data file matches {pattern}.")
    _check_glob_splits(pattern, paths, held_out, rules)
    _check_formats(paths, rules)
    # A glob may choose among a set's shards, so it is the set in the folder that has to be whole.
    sets = set(map(_set_of, paths))
    beside = (path for folder in sorted({one.parent for one in paths}) for path in _list(folder))
    check_shards([path for path in beside if _set_of(path) in sets], rules)
    return paths


def _root_of(pattern: str) -> Path:
    return next(parent for parent in Path(pattern).parents if parent.is_dir())


def _set_of(path: Path) -> Path:
    """Return a file's path without its shard's number."""
    stem = _stem(path)
    return path.with_name(_SHARD.sub(r"*\2", stem) + path.name.removeprefix(stem))


def _check_glob_splits(pattern: str, paths: list[Path], held_out: bool, rules: Rules) -> None:
    root = _root_of(pattern)
    names = {path: splits_named_in(str(path.relative_to(root))) for path in paths}
    held = [path for path in paths if names[path].intersection(HELD_OUT_SPLITS)]
    if 0 < len(held) < len(paths):
        raise UsageError(f"{rules.key}: {pattern} mixes {held[0]} with other splits. {_REMEDY}")
    asked = splits_named_in(str(Path(pattern).relative_to(root.parent)))
    foreign = set(["train"] if held_out else HELD_OUT_SPLITS) - asked
    if strays := [path for path in paths if names[path] & foreign]:
        raise UsageError(
            f"{rules.key}: {pattern} matches {strays[0]}, which is named for another split. To "
            "read it, name the file in a list, or its split in the glob."
        )


def check_shards(paths: list[Path], rules: Rules) -> None:
    """Refuse numbered files unless each series of them is one whole set."""
    series = defaultdict(list)
    for path in paths:
        if shard := _SHARD.search(_stem(path)):
            series[path.parent / f"{shard.string[: shard.start()]}*"].append(shard)
    for name, shards in series.items():
        numbers = sorted(int(shard[1]) for shard in shards)
        totals = {int(shard[2] or len(shards)) for shard in shards}
        if numbers[0] > 1 and not any(shard[2] or shard[1][0] == "0" for shard in shards):
            continue  # they are years or sizes
        first = min(numbers[0], 1)
        missing = sorted(set(range(first, first + min(*totals, len(shards) + 1))) - set(numbers))
        if len(totals) > 1 or missing or totals != {len(shards)}:
            cause = f"lack shard {missing[0]}" if missing else "are shards of several sets"
            rules.refuse(f"{rules.key}: the files {name} {cause}. Mend the set, or list its files.")


def _files_of_split(name: str, entries: list[Path], rules: Rules) -> list[Path]:
    are_shards = all(_SHARD.search(_stem(path)) and not path.is_dir() for path in entries)
    series = {(path.parent, _SHARD.sub("", _stem(path))) for path in entries}
    if len(entries) > 1 and not (are_shards and len(series) == 1):
        listed = " and ".join(map(str, entries[:3]))
        raise UsageError(f"{rules.key}: {listed} could each be the split. {_REMEDY}")
    paths = list(_walk(entries[0])) if entries[0].is_dir() else entries
    for path in paths:
        named = splits_named_in(str(path.relative_to(entries[0].parent)))
        if named != splits_named_in(name):
            raise UsageError(f"{rules.key}: {path} may belong to another split. {_REMEDY}")
    _check_formats(paths, rules)
    check_shards(paths, rules)
    return paths


def _check_formats(paths: list[Path], rules: Rules) -> None:
    """Refuse a file that is there in two formats, and plain text among files of rows."""
    seen: dict[Path, Path] = {}
    is_all_text = all(format_of(path) == ".txt" for path in paths)
    for path in paths:
        if (twin := seen.setdefault(path.parent / _stem(path), path)) != path:
            raise UsageError(f"{rules.key}: {twin} and {path} could hold the same rows. {_REMEDY}")
        if format_of(path) == ".txt" and not is_all_text:
            raise UsageError(f"{rules.key}: {path} could be notes or rows. {_REMEDY}")


def _group_as_version_1(folder: Path, entries: list[Path]) -> dict[str, list[Path]]:
    """Group files as a resumed run did: nothing nested, and shorter names first."""

    def choose(paths: list[Path]) -> list[Path]:
        files = [path for path in paths if _VERSION_1_FILE.search(path.name) and not path.is_dir()]
        return sorted(files, key=lambda path: (len(path.parts), len(path.name), path.name))

    groups = defaultdict(list)
    for path in choose(entries):
        groups[re.sub(r"[-_.]\d+(-of-\d+(-[0-9a-f]+)?)?$", "", _stem(path))].append(path)
    subfolders = {name: choose(_list(folder / name)) for name in USUAL_SPLITS}
    return {name: paths for name, paths in subfolders.items() if paths} | groups


def _list(folder: Path) -> list[Path]:
    paths = folder.iterdir() if folder.is_dir() else []
    return sorted(filter(_is_data, paths), key=_in_counting_order)


def _walk(folder: Path) -> Iterator[Path]:
    for path in _list(folder):
        yield from _walk(path) if path.is_dir() else [path]


def _is_data(path: Path) -> bool:
    return not _NOT_DATA.match(path.name) and (has_data_suffix(path.name) or path.is_dir())


def _in_counting_order(path: Path) -> tuple[str, Path]:
    """Sort shard 10 after shard 9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path


def _stem(path: Path) -> str:
    return unpacked_name(path).stem
