"""Writing a model's weights for an inference engine, which reads them once and in its precision."""

import re
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from onetrunk.core.errors import UsageError
from onetrunk.model.loading.quantized import build_shell
from onetrunk.model.loading.saving import collect_plain_weights
from onetrunk.model.loading.trainable import has_adapter, without_wrapper
from onetrunk.model.patches.reroute import blocks_in

Part = Literal["adapter", "base", "merged"]


def require_mergeable(model: Any) -> None:
    """Refuse an adapter that is more than a difference of weights."""
    if not has_adapter(model):
        return
    is_lora = (settings := model.active_peft_config).peft_type == "LORA"
    layers = (layer for layer in model.modules() if "lora_A" in layer._modules)
    if not is_lora or settings.lora_bias or any(layer.lora_variant for layer in layers):
        raise UsageError(
            "sampler.engine: vLLM can follow plain LoRA, and this adapter is another kind. Use "
            "local, or merge it with `onetrunk export --merge` and train on from that."
        )


def find_servable_rank(model: Any, largest: int) -> int | None:
    """Return the adapter's rank, if it is plain LoRA on the blocks' linear layers and no more."""
    if not has_adapter(model):
        return None
    settings = model.active_peft_config
    inside = {module for block in blocks_in(model) for module in block.modules()}
    is_plain = all(
        layer in inside and isinstance(layer.base_layer, nn.Linear)
        for layer in model.modules()
        if "lora_A" in layer._modules
    )
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    is_all = all(re.search(r"\.lora_[AB]\.[^.]+\.weight$", name) for name in trained)
    extras = ("modules_to_save", "trainable_token_indices", "rank_pattern", "alpha_pattern")
    has_more = any(getattr(settings, name) for name in extras) or settings.r > largest
    keeps_base = settings.init_lora_weights in (True, False, "gaussian")  # unlike PiSSA
    return settings.r if is_plain and keeps_base and is_all and trained and not has_more else None


def write_part(model: Any, folder: Path, part: Part, dtype: torch.dtype) -> None:
    if part == "adapter":
        model.save_pretrained(folder, save_embedding_layers=False)
        return
    inner = without_wrapper(model)
    shell = build_shell(inner)
    weights, casts = collect_plain_weights(inner, shell, merge=part == "merged"), {}

    def cast(weight: Tensor) -> Tensor:
        """Round a matrix, and only once if it is tied."""
        if weight.ndim < 2 or not weight.is_floating_point():
            return weight
        if (key := (weight.data_ptr(), weight.shape)) not in casts:
            casts[key] = weight.to("cpu", dtype)
        return casts[key]

    shell.generation_config = type(shell.generation_config)()  # the model's own may not be valid
    shell.save_pretrained(folder, state_dict={name: cast(own) for name, own in weights.items()})
