"""The three ways to train: everything, the top blocks, or adapters."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from onetrunk.core.errors import UsageError
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading import hub
from onetrunk.model.loading.lora import (
    adapter_weights,
    add_adapter,
    add_token_rows,
    is_named,
    require_same_adapter,
)
from onetrunk.model.loading.vocabulary import is_tied, plain_layer, untie_head
from onetrunk.model.network.anatomy import Anatomy, is_multimodal, stack_of, text_backbone


def has_adapter(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def without_wrapper(model: Any) -> Any:
    """Return the transformers model inside a peft model, its adapter layers included."""
    return model.get_base_model() if has_adapter(model) else model


def choose_trainable(
    model: Any, anatomy: Anatomy, settings: ModelConfig, rows: Sequence[int] = ()
) -> Any:
    """Set `requires_grad` throughout, and return the model in the form in which it is saved.

    An adapter also trains the `rows` of the embedding and the head.
    """
    inner = without_wrapper(model)
    parts = [inner]
    if settings.top_layers:
        parts = top_blocks(inner.get_submodule(anatomy.blocks), settings.top_layers)
    elif is_multimodal(inner.config) and not settings.is_legacy:
        parts = [inner.get_submodule(anatomy.decoder), inner.get_output_embeddings()]
    if settings.lora is None:
        parts += [inner.get_submodule(path) for path in anatomy.after_blocks]
        chosen = [parameter for part in parts for parameter in part.parameters()]
    else:
        if has_adapter(model):
            require_same_adapter(model.active_peft_config, settings.lora)
        else:
            task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
            model = add_adapter(model, parts, settings, task)
        add_token_rows(inner, model, rows, head_only=bool(settings.top_layers))
        chosen = adapter_weights(inner, model, parts if settings.top_layers else [inner])
        if settings.is_legacy:
            named = (entry for part in parts for entry in part.named_parameters())
            chosen = [weight for name, weight in named if "lora_" in name]
    model.requires_grad_(False)
    for parameter in chosen:
        parameter.requires_grad_(True)
    return model


def find_trained_names(
    settings: ModelConfig, whole_modules: Sequence[str], model: Any
) -> list[str]:
    """Name the stored weights that may train, before the model can be run to find them."""
    found = {m for path, m in model.named_modules() if is_named(path, whole_modules)}
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    weights = set(hub.head_weights(model).values()) if is_classifier else set()
    decoder = model.get_decoder() if model.config.is_encoder_decoder else text_backbone(model)
    if settings.top_layers and not settings.lora and (blocks := stack_of(decoder)) is not None:
        found.update(blocks[-settings.top_layers :])
        tables = [m for m in decoder.modules() if isinstance(m, nn.Embedding)]
        below = {weight for part in (blocks, *tables) for weight in part.parameters()}
        weights |= set(decoder.parameters()) - below
    weights.update(weight for module in found for weight in module.parameters())
    if is_tied(model) and model.get_output_embeddings() in found:
        weights.add(model.get_input_embeddings().weight)
    return [name for name, w in model.named_parameters(remove_duplicate=False) if w in weights]


def merge_adapter(model: Any, is_legacy: bool) -> Any:
    """Add an adapter into its base. A head that it makes differ from the embedding is untied."""
    if is_legacy:
        return model.merge_and_unload()
    inner = without_wrapper(model)
    was_tied = is_tied(inner)
    if was_tied:
        embedding, head = inner.get_input_embeddings(), inner.get_output_embeddings()
        has_same_rows = "token_adapter" in head._modules and head.token_adapter.tied_adapter
        if any(plain_layer(layer) is not layer for layer in (embedding, head)) and not (
            has_same_rows or "modules_to_save" in head._modules
        ):
            untie_head(inner)
    model = model.merge_and_unload()
    if model.get_output_embeddings() is not None and not is_tied(model):
        for config in (model.config, model.config.get_text_config()):
            if was_tied or not model.config.is_encoder_decoder:
                config.tie_word_embeddings = False
    return model


def top_blocks(blocks: nn.ModuleList, count: int) -> list[nn.Module]:
    if count > len(blocks):
        raise UsageError(
            f"model.top_layers: {count} is more than the model's {len(blocks)} blocks."
        )
    return list(blocks[-count:])


def require_usable_adapter(model: Any) -> None:
    if has_adapter(model) and model.active_peft_config.is_prompt_learning:
        raise UsageError("model.name: a prompt-learning adapter can be neither merged nor trained.")
    if not has_adapter(model) and any(hasattr(part, "base_layer") for part in model.modules()):
        raise UsageError(
            "model.name: this model already holds adapter layers. Pass the peft model around "
            "it, or load the model again."
        )
