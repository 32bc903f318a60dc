"""Writing and reading checkpoints as safetensors and JSON. docs/checkpoints.md has the format."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from onetrunk.core.errors import UsageError
from onetrunk.core.files import atomic_write, checksum, sync, writing
from onetrunk.engine import ranks
from onetrunk.model.loading.weights import Held

FORMAT_VERSION = 1

_MANIFEST, _VALUES = "manifest.json", "state.json"
_FILE_BYTES = 2**29  # a file's tensors are on the host together


class State(NamedTuple):
    values: dict[str, Any]
    tensors: Mapping[str, Mapping[str, Any]]  # by part, and then by name


class DamagedError(Exception):
    pass


def is_checkpoint_file(name: str) -> bool:
    return name in (_MANIFEST, _VALUES) or bool(re.fullmatch(r"\w+-\d{5}\.safetensors", name))


def write_checkpoint(folder: Path, state: State) -> None:
    """Write a checkpoint, shared among the ranks that see the folder. Rank 0 writes the values."""
    with atomic_write_together(folder) as stage:
        text = json.dumps(state.values, indent=1, default=_as_json)
        ranks.on_rank_zero(lambda: (stage / _VALUES).write_text(text, "utf-8"))
        sees = ranks.all_gather_int((stage / _VALUES).exists())
        writers = [rank for rank, is_visible in enumerate(sees) if is_visible]
        files: dict[str, str] = {}
        for part, tensors in state.tensors.items():
            for number, writer_of in enumerate(_assign_writers(tensors, writers)):
                own = {}
                for name, writer in writer_of.items():
                    whole = tensors[name].detach()
                    if writer == ranks.world.rank:
                        own[name] = whole.cpu().contiguous()
                place = number * ranks.world.count + ranks.world.rank + 1
                file = stage / f"{part}-{place:05}.safetensors"
                for written in ranks.on_every_rank(partial(_write_part, folder, file, own)):
                    files |= written
        ranks.on_rank_zero(lambda: _write_manifest(stage, files))


def _as_json(value: Any) -> Any:
    """Convert a value that JSON lacks, such as a tensor in a user's method."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextmanager
def atomic_write_together(folder: Path) -> Iterator[Path]:
    """Yield a staging folder to every rank. Rank 0 renames it once all are done."""
    with ExitStack() as staging:

        def begin() -> Path:
            (stage := staging.enter_context(atomic_write(folder))).mkdir()
            return stage

        yield ranks.on_rank_zero(begin)
        ranks.on_rank_zero(staging.close)


def _assign_writers(tensors: Mapping[str, Held], writers: list[int]) -> Iterator[dict[str, int]]:
    """Assign each tensor to a writer, in rounds of one file for each writer."""
    writer_of: dict[str, int] = {}
    sizes = dict.fromkeys(writers, 0)
    for name, tensor in tensors.items():
        if 0 < min(sizes.values()) > _FILE_BYTES - tensor.nbytes:
            yield writer_of
            writer_of, sizes = {}, dict.fromkeys(writers, 0)
        writer_of[name] = min(sizes, key=sizes.__getitem__)
        sizes[writer_of[name]] += tensor.nbytes
    if writer_of:
        yield writer_of


def _write_part(folder: Path, file: Path, tensors: dict[str, Tensor]) -> dict[str, str]:
    if not tensors:
        return {}
    with writing(folder):
        save_file(tensors, file)
        shutil.copymode(file.with_name(_VALUES), file)  # safetensors ignores the umask
        sync(file)
        return {file.name: checksum(file)}


def _write_manifest(stage: Path, files: dict[str, str]) -> None:
    files = files | {_VALUES: checksum(stage / _VALUES)}
    manifest = {"format_version": FORMAT_VERSION, "xxh3_128": dict(sorted(files.items()))}
    (stage / _MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State

    @classmethod
    def verified(cls, folder: Path) -> Self:
        """Open a checkpoint, or raise DamagedError if a file is not as it was written."""
        parts: dict[str, list[Path]] = {}
        for name, expected in _read_manifest(folder).items():
            with _reading(folder / name):
                if checksum(folder / name) != expected:
                    raise DamagedError(f"{name} is not as it was written")
            if name != _VALUES:
                parts.setdefault(name.rpartition("-")[0], []).append(folder / name)
        values = json.loads((folder / _VALUES).read_text("utf-8"))
        return cls(folder, State(values, {part: _Stored(files) for part, files in parts.items()}))


def find_on_rank_zero(find: Callable[[], Checkpoint | None]) -> Checkpoint | None:
    """Find a checkpoint on rank 0, which relays its tensors, so that no other needs the files."""
    found: list[Checkpoint] = []

    def outline() -> tuple[Path, dict[str, Any], dict[str, list[str]]] | None:
        if (checkpoint := find()) is None:
            return None
        found.append(checkpoint)
        values, tensors = checkpoint.state
        return checkpoint.folder, values, {part: list(own) for part, own in tensors.items()}

    if (outlined := ranks.on_rank_zero(outline)) is None:
        return None
    folder, values, names = outlined
    stored = found[0].state.tensors if found else {}
    tensors = {part: _Relayed(own, stored.get(part, {})) for part, own in names.items()}
    return Checkpoint(folder, State(values, tensors))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Report a missing file as damage, and an unreadable one, which may be whole, as an error."""
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedError(f"{path.name} is missing") from error
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. If that lasts, move this checkpoint away, and "
            "the one before is used."
        ) from error


def _read_manifest(folder: Path) -> dict[str, str]:
    with _reading(folder / _MANIFEST):
        content = (folder / _MANIFEST).read_bytes()
    try:
        manifest = json.loads(content)
        is_later = manifest["format_version"] > FORMAT_VERSION
        files = {} if is_later else dict(manifest["xxh3_128"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{_MANIFEST} is not as it was written") from error
    if is_later:
        raise UsageError(
            f"{folder} has format {manifest['format_version']}, and this version of onetrunk "
            f"reads up to {FORMAT_VERSION}. Upgrade."
        )
    present = {path.name for path in folder.glob("[!.]*.safetensors")}
    if {*present, _VALUES} - files.keys() or any(Path(name).name != name for name in files):
        raise DamagedError(f"{_MANIFEST} does not list the folder's files")
    return files


class _Lazy(Mapping[str, Tensor]):
    """Reads each tensor only when it is asked for, so that loading holds no second copy."""

    _names: Mapping[str, Any]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Stored(_Lazy):
    def __init__(self, files: list[Path]) -> None:
        opened = [safe_open(file, "pt", backend="pread") for file in files]
        self._names = {name: file for file in opened for name in file.offset_keys()}

    def __getitem__(self, name: str) -> Tensor:
        return self._names[name].get_tensor(name)


class _Relayed(_Lazy):
    def __init__(self, names: list[str], on_first: Mapping[str, Tensor]) -> None:
        self._names = dict.fromkeys(names)
        self._on_first = on_first

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        return ranks.tensor_on_rank_zero(lambda: self._on_first[name])
