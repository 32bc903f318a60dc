"""A model as a folder that plain transformers, or peft, loads."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from onetrunk.model.quantized import dense_weight, unquantized_shell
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
        shell = unquantized_shell(base)
        shell.generation_config = base.generation_config
        weights = plain_weights(base, shell, merge=False)
        _write_weights(shell, stage / BASE_FOLDER, state_dict=weights)
        settings = model.active_peft_config
        settings.base_model_name_or_path = str(stage.parent.absolute() / BASE_FOLDER)
        settings.revision = None
    # Left to decide, peft would look the base up on the hub to see if its embeddings have changed.
    model.save_pretrained(stage, save_embedding_layers=False)


@torch.no_grad()
def plain_weights(model: Any, shell: Any, merge: bool) -> dict[str, Tensor]:
    """Unquantised, with each adapter added in or left out. The model's own stay as they are."""
    own = _without_adapter(model.state_dict())
    weights = {name: own[name] for name in shell.state_dict()}
    for path, plain in shell.named_modules():
        if isinstance(plain, nn.Linear | Conv1D):
            layer, weight = model.get_submodule(path), weights[f"{path}.weight"]
            if not weight.is_floating_point():
                weight = dense_weight(getattr(layer, "base_layer", layer), plain).cpu()
            for adapter in getattr(layer, "lora_A", ()) if merge else ():
                delta = layer.get_delta_weight(adapter).cpu()
                is_turned = layer.fan_in_fan_out != isinstance(plain, Conv1D)
                weight = weight.cpu() + (delta.T if is_turned else delta)
            weights[f"{path}.weight"] = weight
    return weights


def write_merged(model: Any, stage: Path) -> None:
    shell = unquantized_shell(model)
    shell.save_pretrained(stage, state_dict=plain_weights(model, shell, merge=True))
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
    """Loading in the frozen weights' precision would round away much of the training."""
    model.config.dtype = torch.float32
    model.config.save_pretrained(folder)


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
