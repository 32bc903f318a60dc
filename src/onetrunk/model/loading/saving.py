"""Saving a model as a folder that plain transformers, or peft, loads."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from onetrunk.core.files import (
    ADAPTER_CONFIG,
    BASE_FOLDER,
    CARD,
    remove,
)
from onetrunk.model.loading.identity import ModelFiles
from onetrunk.model.loading.quantized import build_shell, dequantize_weight
from onetrunk.model.loading.stored_weights import restore_unrounded
from onetrunk.model.loading.trainable import has_adapter
from onetrunk.model.network.anatomy import is_multimodal
from onetrunk.model.patches.experts import is_expert_adapter

_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)


def write_model(model: Any, stage: Path, base_is_stored: bool, with_tables: bool = False) -> None:
    """Write a model or an adapter, with a copy of the base if that cannot be loaded by name.

    An adapter `with_tables` also holds the whole embedding and head.
    """
    if not has_adapter(model):
        _write_weights(model, stage)
        return
    settings = model.active_peft_config
    if tied := getattr(settings, "modules_to_tie", None):
        # peft has dropped the head's name, by which it knows to tie the tables again on loading.
        settings.modules_to_save = sorted({*settings.modules_to_save, *tied})
    if not base_is_stored:
        base = model.get_base_model()
        shell = build_shell(base)
        shell.generation_config = base.generation_config
        weights = collect_plain_weights(base, shell, merge=False)
        _write_weights(shell, stage / BASE_FOLDER, state_dict=weights)
        settings.base_model_name_or_path = str(stage.parent.absolute() / BASE_FOLDER)
        settings.revision = None
    # Left to decide, peft would look the base up on the hub to see if its embeddings have changed.
    model.save_pretrained(stage, save_embedding_layers=with_tables)
    remove(stage / CARD)  # peft's blank form


def keep_as_stored(model: Any, stage: Path, files: ModelFiles | None, unrounds: bool) -> None:
    """Complete a saved model from its source: unrounded frozen weights, and processor files."""
    if files is None:
        return
    if unrounds and not has_adapter(model):
        restore_unrounded(stage, files.weight_paths(), model.base_model_prefix)
    if is_multimodal(model.config):
        # A processor would prefer its older file to the template that the tokenizer has saved.
        template = [] if (stage / "chat_template.jinja").exists() else ["chat_template.json"]
        for path in files.paths(*_PROCESSOR_FILES, *template):
            shutil.copyfile(path, stage / path.name)


def name_own_base(folder: Path, place: Path) -> None:
    """Point an adapter at its own copy of the base, for when the folder moves to `place`."""
    if (folder / BASE_FOLDER).is_dir():
        settings = json.loads((folder / ADAPTER_CONFIG).read_text("utf-8"))
        settings["base_model_name_or_path"] = str(place.absolute() / BASE_FOLDER)
        (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2), "utf-8")


@torch.no_grad()
def collect_plain_weights(model: Any, shell: Any, merge: bool) -> dict[str, Tensor]:
    """Return dense weights with adapters merged or left out. The model is not changed."""
    own = _without_adapter(model.state_dict(), merge)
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
    for path, layer in model.named_modules() if merge else ():
        if is_expert_adapter(layer):
            (name,) = _without_adapter({f"{path}.{layer.parameter_name}": None})
            weights[name] = (
                weights[name].cpu() + layer.get_delta_weight(layer.active_adapters[0]).cpu()
            )
        elif "token_adapter" in layer._modules:
            weights[f"{path}.weight"] = _merge_rows(layer.token_adapter)
    return weights


def _merge_rows(layer: Any) -> Tensor:
    (name,) = layer.active_adapters
    table = layer.base_layer.weight.to("cpu", torch.float32, copy=True)
    table[layer.token_indices[name]] = layer.trainable_tokens_delta[name].cpu()
    return table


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


def _without_adapter(weights: dict[str, Any], merge: bool = False) -> dict[str, Any]:
    """Name the weights as the plain model does. With `merge`, a trained module replaces its own."""
    plain = {
        re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", name): tensor
        for name, tensor in weights.items()
        if ".lora_" not in name and ".modules_to_save." not in name
    }
    return plain | {
        re.sub(r"\.modules_to_save\.[^.]+", "", name): tensor
        for name, tensor in weights.items()
        if merge and ".modules_to_save." in name
    }
