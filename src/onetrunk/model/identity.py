"""What tells one model from another, whatever its name or place."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils.hub import cached_file
from xxhash import xxh3_128

from onetrunk import hub
from onetrunk.durable import checksum
from onetrunk.model.saving import ADAPTER_CONFIG, BASE_FOLDER, holds_adapter

Identity = dict[str, str]  # a checksum for each file, or a hub commit

# Stored checkpoints hold the checksums of exactly these, so a change needs a migration.
_FILES = (
    *("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "critic/*.safetensors"),
    *("*config.json", "tokenizer.json", "vocab.*", "merges.txt", "*.model", "*.spm", "*.jinja"),
)
_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "subfolder")


def identity_of(
    key: str, model: Any, revision: str | None = None, load_kwargs: Mapping[str, Any] | None = None
) -> Identity:
    """Of a folder, a hub id, a loaded model or a tokenizer. An adapter's includes its base's."""
    if isinstance(model, nn.Module):
        return {"the weights": _of_weights(model)}
    if not isinstance(model, str):
        tokens = json.dumps(sorted(model.get_vocab().items()))
        return {"the vocabulary": xxh3_128(tokens.encode()).hexdigest()}
    name = hub.model_folder(model)
    options = {k: v for k, v in (load_kwargs or {}).items() if k in _HUB_OPTIONS}
    with hub.loading(key, name):
        if Path(name).is_dir():
            folder = Path(name, options.get("subfolder") or "")
            files = {p for pattern in _FILES for p in folder.glob(pattern) if p.name[0] != "."}
            found = {p.relative_to(folder).as_posix(): checksum(p) for p in sorted(files)}
        else:
            folder = _snapshot(name, revision, options)
            commit = next(p for p in (folder, *folder.parents) if p.parent.name == "snapshots")
            found = {"commit": commit.name}
    if not holds_adapter(folder):
        return found
    adapter = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
    own_base = folder / BASE_FOLDER
    base = str(own_base) if own_base.is_dir() else adapter["base_model_name_or_path"]
    below = identity_of(key, base, adapter.get("revision"), options)
    return found | {f"its base's {part}": mark for part, mark in below.items()}


def _snapshot(name: str, revision: str | None, options: dict[str, Any]) -> Path:
    """The folder in the hub's cache that the name leads to."""
    failures = []
    for file in (ADAPTER_CONFIG, "config.json", "tokenizer_config.json", "tokenizer.json"):
        try:
            return Path(str(cached_file(name, file, revision=revision, **options))).parent
        except OSError as error:
            failures.append(error)
    raise failures[1]


def _of_weights(model: nn.Module) -> str:
    digest = xxh3_128()
    for name, weight in model.named_parameters():
        digest.update(name.encode())
        digest.update(weight.detach().flatten().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()
