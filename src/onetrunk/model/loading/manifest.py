"""The list of files that onetrunk wrote into a folder, which tells them from edits and damage."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from onetrunk.core.errors import UsageError
from onetrunk.core.files import (
    BASE_CHECKSUMS,
    BASE_FOLDER,
    CARD,
    RECORDS,
    SAVED_MODELS,
    checksum,
    checksum_of_text,
    is_run,
    shorten,
    write_text,
)

MANIFEST = "onetrunk_files.json"
WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("critic/critic.safetensors", BASE_CHECKSUMS),
)

_OPTIONAL = (CARD, BASE_CHECKSUMS, *RECORDS.values())
_SETTINGS = ("config.json", ".jinja")  # the endings of files that users edit


def list_files(folder: Path) -> list[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if path != Path(MANIFEST))


def write_manifest(folder: Path, without: Collection[str] = ()) -> None:
    names = (name for name in list_files(folder) if name not in without)
    _store(folder, {name: checksum(folder / name) for name in names})


def add_file(folder: Path, name: str, text: str) -> None:
    """Write one more file. It is listed first, so that a kill cannot make it seem a user's."""
    if listed := read_manifest(folder):
        _store(folder, listed | {name: checksum_of_text(text)})
    write_text(folder / name, text)


def _store(folder: Path, listed: dict[str, str]) -> None:
    write_text(folder / MANIFEST, json.dumps({"format_version": 1, "xxh3_128": listed}, indent=1))


def read_manifest(folder: Path) -> dict[str, str]:
    """Return the listed checksums, of which a missing or damaged manifest has none."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        listed = dict(json.loads((folder / MANIFEST).read_bytes())["xxh3_128"])
        root = folder.resolve()  # the folder may be someone else's
        return {k: v for k, v in listed.items() if (root / k).parent.resolve().is_relative_to(root)}
    return {}


def is_runs_model(folder: Path) -> bool:
    return folder.name in SAVED_MODELS and is_run(folder.parent)


def find_own_files(folder: Path) -> set[str]:
    """Find the files that are still as onetrunk wrote them."""
    if is_runs_model(folder) and _is_of_first_release(folder):
        shards = "model-?????-of-?????.safetensors"
        patterns = (*WEIGHT_FILES, shards, f"{BASE_FOLDER}/*", *RECORDS.values())
        return {path.relative_to(folder).as_posix() for p in patterns for path in folder.glob(p)}
    listed = read_manifest(folder)
    return {k for k in listed if (folder / k).is_file() and checksum(folder / k) == listed[k]}


def _is_of_first_release(folder: Path) -> bool:
    """Tell a model that never had a manifest from one whose user changed it and deleted that."""
    if (folder / MANIFEST).exists():
        return False
    with suppress(FileNotFoundError, ValueError, KeyError):
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        return settings["onetrunk_text_format"]["format_version"] == 1
    return True


def find_damage(folder: Path, may_be_edited: bool = True) -> str | None:
    """Describe the first damaged file. A model's settings may differ, while they can be read."""
    if not (folder / MANIFEST).exists():
        cut = (path for path in folder.glob("[!.]*.safetensors") if not _can_be_read(path))
        return next((f"{path.name} cannot be read" for path in cut), None)
    if not (listed := read_manifest(folder)):
        return f"{MANIFEST} is not as it was written"
    for name in sorted(listed.keys() - find_own_files(folder) - set(_OPTIONAL)):
        if not (folder / name).is_file():
            return f"{name} is missing"
        if not (may_be_edited and name.endswith(_SETTINGS) and _can_be_read(folder / name)):
            return f"{name} is not as it was written"
    return None


def require_whole(folder: Path) -> None:
    if damage := find_damage(folder):
        remedy = "Restore it from a copy, or export a checkpoint of its run with --checkpoint."
        if (folder / MANIFEST).exists():
            remedy += f" If you changed it yourself, delete its {MANIFEST}."
        raise UsageError(f"{shorten(folder)} is damaged: {damage}. {remedy}")


def _can_be_read(path: Path) -> bool:
    with suppress(ValueError, SafetensorError):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt"):
                return True
        text = path.read_text("utf-8")
        return bool(json.loads(text) if path.suffix == ".json" else text and "\0" not in text)
    return False
