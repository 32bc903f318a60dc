"""A model as a folder that plain transformers, or peft, loads."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from onetrunk.model.trainable import has_adapter

BASE_FOLDER = "adapter_base"

# Loaders prefer one kind of these to another, so none may be left from an earlier save.
_WEIGHTS = ("adapter_config.json", "adapter_model.*", "model*.safetensors*", "critic", BASE_FOLDER)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to write in. What `folder` holds stays whole until the writing is complete."""
    stage = folder / ".saving"
    _remove(stage)
    stage.mkdir(parents=True)
    try:
        yield stage
        written = [folder / entry.name for entry in stage.iterdir()]
        for old in [*written, *(path for pattern in _WEIGHTS for path in folder.glob(pattern))]:
            _remove(old)
        for target in written:
            (stage / target.name).rename(target)
    finally:
        _remove(stage)


def write_model(model: Any, stage: Path, base_is_stored: bool) -> None:
    """An adapter whose base cannot be loaded by name gets a copy of that base beside it."""
    if not has_adapter(model):
        _write_weights(model, stage)
        return
    if not base_is_stored:
        base = model.get_base_model()
        _write_weights(base, stage / BASE_FOLDER, state_dict=_without_adapter(base.state_dict()))
        settings = model.active_peft_config
        settings.base_model_name_or_path = str(stage.parent.absolute() / BASE_FOLDER)
        settings.revision = None
    # Left to decide, peft would look the base up on the hub to see if its embeddings have changed.
    model.save_pretrained(stage, save_embedding_layers=False)


@torch.no_grad()
def merged_weights(model: Any) -> dict[str, Any]:
    """With each adapter added in. The model's own weights stay as they are, bit for bit."""
    weights = _without_adapter(model.state_dict())
    for path, module in model.named_modules():
        for adapter in getattr(module, "lora_A", ()):
            weights[f"{path}.weight"] = module.weight + module.get_delta_weight(adapter)
    return weights


def _write_weights(model: Any, folder: Path, **options: Any) -> None:
    # transformers refuses to save decoding defaults that it finds inconsistent, weights and all.
    defaults, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, **options)
    finally:
        model.generation_config = defaults
    defaults.to_json_file(folder / "generation_config.json")


def _without_adapter(weights: dict[str, Any]) -> dict[str, Any]:
    return {
        name.replace(".base_layer.", ".").replace(".original_module.", "."): tensor
        for name, tensor in weights.items()
        if ".lora_" not in name and ".modules_to_save." not in name
    }


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
