"""A state as a folder of safetensors and JSON, and back. docs/checkpoints.md has the format."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from onetrunk.durable import appearing, checksum
from onetrunk.errors import UsageError

FORMAT_VERSION = 1

_MANIFEST, _VALUES = "manifest.json", "state.json"
_FILE_BYTES = 2**29  # a file's tensors are on the host together


class State(NamedTuple):
    values: dict[str, Any]
    tensors: Mapping[str, Mapping[str, Tensor]]  # by part, and then by name


class DamagedError(Exception):
    pass


def write_checkpoint(folder: Path, state: State) -> None:
    with appearing(folder) as stage:
        stage.mkdir()
        (stage / _VALUES).write_text(json.dumps(state.values, indent=1, default=str), "utf-8")
        for part, tensors in state.tensors.items():
            for number, names in enumerate(_files_of(tensors), 1):
                file = stage / f"{part}-{number:05}.safetensors"
                save_file({name: tensors[name].detach().cpu().contiguous() for name in names}, file)
                shutil.copymode(stage / _VALUES, file)  # safetensors ignores the umask
        files = {path.name: checksum(path) for path in sorted(stage.iterdir())}
        manifest = {"format_version": FORMAT_VERSION, "xxh3_128": files}
        (stage / _MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")


def _files_of(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, tensor in tensors.items():
        if names and size + tensor.nbytes > _FILE_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.nbytes
    if names:
        yield names


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State

    @classmethod
    def verified(cls, folder: Path) -> Self:
        """Raises a DamagedError unless every file is as it was written."""
        parts: dict[str, list[Path]] = {}
        for name, expected in _listed_files(folder).items():
            with _reading(folder / name):
                if checksum(folder / name) != expected:
                    raise DamagedError(f"{name} is not as it was written")
            if name != _VALUES:
                parts.setdefault(name.rpartition("-")[0], []).append(folder / name)
        values = json.loads((folder / _VALUES).read_text("utf-8"))
        return cls(folder, State(values, {part: _Stored(files) for part, files in parts.items()}))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A file that cannot be read just now may well be whole, so that is no reason to go back."""
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedError(f"{path.name} is missing") from error
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. If that lasts, move this checkpoint away, and "
            "the one before is used."
        ) from error


def _listed_files(folder: Path) -> dict[str, str]:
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


class _Stored(Mapping[str, Tensor]):
    """Each tensor is read when it is asked for, so that loading holds no second copy."""

    def __init__(self, files: list[Path]) -> None:
        opened = [safe_open(file, "pt", backend="pread") for file in files]
        self._homes = {name: file for file in opened for name in file.offset_keys()}

    def __getitem__(self, name: str) -> Tensor:
        return self._homes[name].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)
