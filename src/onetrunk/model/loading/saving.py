"""Saving a model as a folder that plain transformers, or peft, loads."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from onetrunk.core.errors import UsageError
from onetrunk.core.files import (
    ADAPTER_CONFIG,
    BASE_CHECKSUMS,
    BASE_FOLDER,
    MODEL_CONFIGS,
    remove,
    sync,
    sync_tree,
    writing,
)
from onetrunk.model.loading.quantized import build_shell, dequantize_weight
from onetrunk.model.loading.trainable import has_adapter

# Loaders prefer one kind of these to another, so none may be left from an earlier save.
_WEIGHT_FILES = ("adapter_model.*", "model*.safetensors*")
_WEIGHTS = (*_WEIGHT_FILES, "critic", BASE_FOLDER, BASE_CHECKSUMS)


def require_replaceable(folder: Path) -> None:
    """Refuse a folder in which saving would overwrite files that are not a model's."""
    if any(path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)):
        return
    for path in (path for name in (*MODEL_CONFIGS, *_WEIGHTS) for path in folder.glob(name)):
        raise UsageError(f"{path} is not part of a saved model, and would be lost. Save elsewhere.")


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `folder` once all are written."""
    stage = folder / ".saving"
    is_new = not folder.exists()
    with writing(folder):
        remove(stage)
        stage.mkdir(parents=True)
        try:
            yield stage
            sync_tree(stage)
            _move_in(stage, folder)
        finally:
            remove(stage)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def _move_in(stage: Path, folder: Path) -> None:
    """Move the files in. The config is removed first and added last, so a mix never loads."""
    written = sorted((entry.name for entry in stage.iterdir()), key=MODEL_CONFIGS.__contains__)
    stale = [path.name for pattern in _WEIGHTS for path in folder.glob(pattern)]
    for name in (*MODEL_CONFIGS, *stale, *written):
        remove(folder / name)
    for name in written:
        (stage / name).replace(folder / name)
    sync(folder)


def write_model(model: Any, stage: Path, base_is_stored: bool) -> None:
    """Write a model or an adapter, with a copy of the base if that cannot be loaded by name."""
    if not has_adapter(model):
        _write_weights(model, stage)
        return
    if not base_is_stored:
        base = model.get_base_model()
        shell = build_shell(base)
        shell.generation_config = base.generation_config
        weights = collect_plain_weights(base, shell, merge=False)
        _write_weights(shell, stage / BASE_FOLDER, state_dict=weights)
        settings = model.active_peft_config
        settings.base_model_name_or_path = str(stage.parent.absolute() / BASE_FOLDER)
        settings.revision = None
    # Left to decide, peft would look the base up on the hub to see if its embeddings have changed.
    model.save_pretrained(stage, save_embedding_layers=False)


def name_own_base(folder: Path, place: Path) -> None:
    """Point an adapter at its own copy of the base, for when the folder moves to `place`."""
    if (folder / BASE_FOLDER).is_dir():
        settings = json.loads((folder / ADAPTER_CONFIG).read_text("utf-8"))
        settings["base_model_name_or_path"] = str(place.absolute() / BASE_FOLDER)
        (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2), "utf-8")


@torch.no_grad()
def collect_plain_weights(model: Any, shell: Any, merge: bool) -> dict[str, Tensor]:
    """Return dense weights with adapters merged or left out. The model is not changed."""
    own = _without_adapter(model.state_dict())
    weights = {name: own[name] for name in shell.state_dict()}
    for path, plain in shell.named_modules():
        if isinstance(plain, nn.Linear | Conv1D):
            layer, weight = model.get_submodule(path), weights[f"{path}.weight"]
            if not weight.is_floating_point():
                weight = dequantize_weight(getattr(layer, "base_layer", layer), plain).cpu()
            for adapter in getattr(layer, "lora_A", ()) if merge else ():
                delta = layer.get_delta_weight(adapter).cpu()
                is_turned = layer.fan_in_fan_out != isinstance(plain, Conv1D)
                weight = weight.cpu() + (delta.T if is_turned else delta)
            weights[f"{path}.weight"] = weight
    return weights


def write_classifier(model: Any, stage: Path, merge: bool) -> None:
    shell = build_shell(model)
    shell.save_pretrained(stage, state_dict=collect_plain_weights(model, shell, merge))
    _declare_fp32(shell, stage)


def _write_weights(model: Any, folder: Path, **options: Any) -> None:
    # transformers refuses to save decoding defaults that it finds inconsistent, weights and all.
    defaults, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, **options)
    finally:
        model.generation_config = defaults
    _declare_fp32(model, folder)
    defaults.to_json_file(folder / "generation_config.json")


def _declare_fp32(model: Any, folder: Path) -> None:
    """Mark the saved model as fp32, since loading in 16 bits would round training away."""
    model.config.dtype = torch.float32
    model.config.save_pretrained(folder)


def _without_adapter(weights: dict[str, Any]) -> dict[str, Any]:
    return {
        name.replace(".base_layer.", ".").replace(".original_module.", "."): tensor
        for name, tensor in weights.items()
        if ".lora_" not in name and ".modules_to_save." not in name
    }
