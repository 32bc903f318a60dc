"""Checksums that identify a model, whatever its name or place.

Stored runs hold these checksums, so a change to what they cover needs a migration.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils.hub import cached_file
from xxhash import xxh3_128, xxh3_128_hexdigest

from onetrunk.core.files import ADAPTER_CONFIG, BASE_FOLDER, checksum
from onetrunk.model.loading import hub

Identity = dict[str, str]  # a checksum for each file
COMMIT = "commit"  # an entry that is not compared: it says where on the hub the files were

_CONFIGS = ("config.json", ADAPTER_CONFIG, "generation_config.json")
_TOKENIZER = (
    *("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model"),
)
_WEIGHTS = ("model{}.safetensors", "model.safetensors.index{}.json")
_OLDER_WEIGHTS = ("pytorch_model{}.bin", "pytorch_model.bin.index{}.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Saving the same model again, or elsewhere, changes these.
_INCIDENTAL = (
    *("transformers_version", "peft_version", "is_local", "local_files_only"),
    *("_name_or_path", "name_or_path", "base_model_name_or_path", "revision"),
)
_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "subfolder")


class ModelFiles:
    """A model's files, in a folder or on the hub. Hashing weights downloads them."""

    def __init__(
        self, name: str, revision: str | None = None, load_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        name = hub.model_folder(name)
        self.name = str(Path(name).absolute()) if name and Path(name).is_dir() else name
        self._load_kwargs = load_kwargs or {}
        self._options = {k: v for k, v in self._load_kwargs.items() if k in _HUB_OPTIONS}
        self._revision = revision
        self._commit: str | None = None

    def base(self) -> "ModelFiles | None":
        """Return the base model's files if this is an adapter."""
        if (path := self._find(ADAPTER_CONFIG)) is None:
            return None
        adapter, own = json.loads(path.read_text("utf-8")), path.with_name(BASE_FOLDER)
        name = str(own) if own.is_dir() else adapter["base_model_name_or_path"]
        return ModelFiles(name, adapter.get("revision"), self._load_kwargs)

    def identity(self, weights: bool = True) -> Identity:
        found = self._checksums(*_CONFIGS) | self.tokenizer() | (self.weights() if weights else {})
        if base := self.base():
            found |= {
                f"its base's {file}": mark
                for file, mark in base.identity(weights).items()
                if file != COMMIT
            }
        return found | ({COMMIT: self._commit} if self._commit else {})

    def tokenizer(self) -> Identity:
        return self._checksums(*_TOKENIZER)

    def weights(self) -> Identity:
        return self._checksums(*self._weight_files())

    def weight_paths(self) -> list[Path]:
        return self.paths(*self._weight_files())

    def paths(self, *files: str) -> list[Path]:
        """Find those of the files that the model has."""
        return [path for file in files if (path := self._find(file))]

    def _weight_files(self) -> list[str]:
        variant = f".{variant}" if (variant := self._load_kwargs.get("variant")) else ""
        usual = [file.format(variant) for file in (*_WEIGHTS, *_OLDER_WEIGHTS)]
        for file in _ADAPTER_WEIGHTS if self._find(ADAPTER_CONFIG) else usual:
            if (path := self._find(file)) and path.suffix == ".json":
                return sorted(set(json.loads(path.read_text("utf-8"))["weight_map"].values()))
            if path:
                return [file]
        return []

    def _checksums(self, *files: str) -> Identity:
        return {file: _hash_file(path) for file in files if (path := self._find(file))}

    def _find(self, file: str) -> Path | None:
        with suppress(OSError):
            # Given a commit, the cache answers without asking the hub.
            revision = self._commit or self._revision
            if found := cached_file(self.name, file, revision=revision, **self._options):
                if not Path(self.name).is_dir():
                    self._commit = next(_snapshots(Path(found)), None)
                return Path(found)
        return None


def differing(then: Identity, now: Identity) -> list[str]:
    return sorted(part for part in then | now if part != COMMIT and then.get(part) != now.get(part))


def identity_of_object(given: Any) -> Identity:
    """Hash a model or a tokenizer that is already loaded."""
    if not isinstance(given, nn.Module):
        return {"the vocabulary": _hash_json(given.get_vocab())}
    digest = xxh3_128()
    for name, weight in given.named_parameters():
        digest.update(name.encode())
        digest.update(weight.detach().flatten().view(torch.uint8).cpu().numpy().data)
    return {"the weights": digest.hexdigest()}


def _snapshots(path: Path) -> Iterator[str]:
    return (folder.name for folder in path.parents if folder.parent.name == "snapshots")


def _hash_file(path: Path) -> str:
    if path.name.endswith("config.json"):
        return _hash_config(path)
    status = path.stat()
    return _hash_version(path.resolve(), status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _hash_version(path: Path, *_version: int) -> str:
    return checksum(path)


def _hash_config(path: Path) -> str:
    settings = json.loads(path.read_text("utf-8"))
    kept = {key: value for key, value in settings.items() if key not in _INCIDENTAL}
    if isinstance(kept.get("target_modules"), list):  # peft writes out a set
        kept["target_modules"].sort()
    return _hash_json(kept)


def _hash_json(value: Any) -> str:
    return xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
