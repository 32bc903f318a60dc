"""Adding LoRA to a model: which layers, experts, whole modules and token rows it trains."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from onetrunk.core.errors import UsageError, suggest
from onetrunk.model.config import LoraConfig, ModelConfig
from onetrunk.model.footprint.tracing import is_hollow
from onetrunk.model.loading.vocabulary import is_tied, plain_layer
from onetrunk.model.patches.experts import expert_weights

_FUSED, _HALVES = "gate_up_proj", {"gate_proj", "up_proj"}


def add_adapter(
    model: Any, parts: list[nn.Module], settings: ModelConfig, task: str | None = None
) -> Any:
    """Add an adapter to these parts of the model, and return the peft model around it."""
    import peft  # slow to import, and most runs do without

    lora = settings.lora
    assert lora is not None
    whole = _find_whole_modules(model, lora.modules)
    if not is_hollow(model):  # there it may stand in for a loaded adapter, which is kept as it is
        require_no_shared_table(model, lora.modules)
    tables = _table_paths(model) if is_tied(model) and not _find_shared_tables(model) else []
    ties_tables = any(path in whole for path in tables)
    if ties_tables:  # peft ties them if it sees `lm_head`, but knows no embedding such as `wte`
        whole = list(dict.fromkeys([*whole, *tables]))
    inside = {module for part in parts for module in part.modules()}
    inside -= {module for path in whole for module in model.get_submodule(path).modules()}
    head = model.get_output_embeddings()
    modules = {path: module for path, module in model.named_modules() if module in inside}
    layers = {path: m for path, m in modules.items() if isinstance(m, nn.Linear | Conv1D)}
    experts, bypassed = set(), set()
    if not settings.is_legacy:
        experts = {f"{path}.{name}" for path, m in modules.items() for name in expert_weights(m)}
        bypassed = _find_bypassed(modules)
    if lora.targets:
        targets = _match_targets(lora.targets, {*layers, *experts}, bypassed)
    else:
        targets = {path for path in layers if layers[path] is not head} - bypassed | experts
    adapted = targets - experts
    config = peft.LoraConfig(
        task_type=task,
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,  # type: ignore[arg-type]
        target_modules=sorted(adapted),
        target_parameters=sorted(targets & experts) or None,
        modules_to_save=whole or None,
        ensure_weight_tying=ties_tables,
        fan_in_fan_out=any(isinstance(layers[path], Conv1D) for path in adapted),
    )
    revision = settings.revision if task else None
    inner, hollow = model, is_hollow(model)
    model = peft.get_peft_model(model, config, revision=revision, low_cpu_mem_usage=hollow)
    if hollow and config.ensure_weight_tying:  # peft's empty weights have lost the tie
        embedding = plain_layer(inner.get_input_embeddings())
        plain_layer(inner.get_output_embeddings()).weight = embedding.weight
    if experts:
        # peft shortens the paths, and on loading would take a bare `up_proj` for the experts'.
        model.active_peft_config.target_modules = adapted
    return model


def add_token_rows(model: Any, adapter: Any, ids: Sequence[int], head_only: bool) -> None:
    """Have the peft model `adapter` train these rows of the embedding and the head of `model`."""
    from peft.utils.other import set_additional_trainable_modules

    config = adapter.active_peft_config
    if not ids:
        return
    if not hasattr(config, "trainable_token_indices"):
        raise UsageError(
            f"model.name: tokens {sorted(ids)[:5]} are new or untrained, and an adapter of type "
            f"{config.peft_type.value} cannot learn them. Merge it, and train with model.lora."
        )
    name = adapter.active_adapter
    for layer in _find_row_layers(model).values():
        _extend_rows(layer, name, ids)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # A layer that is wrapped already learns these rows with its others.
    layers = [layer for layer in (embedding, head) if layer and plain_layer(layer) is layer]
    if head_only and head is not None:
        layers = [layer for layer in layers if layer is head]
    elif is_tied(model):  # peft gives the head the embedding's rows
        layers = [embedding] if len(layers) == 2 else []
    paths = {module: path for path, module in model.named_modules()}
    if rows := {paths[layer]: sorted(ids) for layer in layers}:
        only_rows: Any = SimpleNamespace(trainable_token_indices=rows, inference_mode=False)
        set_additional_trainable_modules(model, only_rows, model.config.to_dict(), name)
    rows = {path: layer.token_indices[name] for path, layer in _find_row_layers(model).items()}
    config.trainable_token_indices = rows or None


def _find_row_layers(model: nn.Module) -> dict[str, Any]:
    """Find the layers that hold trainable rows, without those that only follow another."""
    found = {path: m._modules.get("token_adapter") for path, m in model.named_modules()}
    return {path: layer for path, layer in found.items() if layer and not layer.tied_adapter}


def _extend_rows(layer: Any, name: str, ids: Sequence[int]) -> None:
    """Add the rows that this layer lacks, and keep what its others have learned."""
    known, learned = layer.token_indices[name], layer.trainable_tokens_delta[name].data
    if new := sorted(set(ids) - set(known)):
        layer.update_layer(name, token_indices=[*known, *new])
        rows = layer.trainable_tokens_delta[name]
        rows.data = torch.cat([learned.float(), rows.data[len(known) :].float()])


def adapter_weights(model: nn.Module, adapter: Any, parts: list[nn.Module]) -> list[nn.Parameter]:
    """List what an adapter trains: its layers in these parts, and its whole modules and rows."""
    bias, prefix = getattr(adapter.active_peft_config, "bias", "none"), adapter.base_model.prefix
    marks = {"all": (prefix, ".bias"), "lora_only": (prefix, "base_layer.bias")}.get(bias, [prefix])
    layers = [w for part in parts for name, w in part.named_parameters() if _has(name, marks)]
    if not layers:
        raise UsageError("model.top_layers: the loaded adapter has no weights in those blocks.")
    others = (".modules_to_save.", ".trainable_tokens_delta.")
    return layers + [weight for name, weight in model.named_parameters() if _has(name, others)]


def require_same_adapter(stored: Any, lora: LoraConfig) -> None:
    if stored.peft_type != "LORA":
        if lora.model_dump() == LoraConfig().model_dump():  # nothing of LoRA's was asked for
            return
        raise UsageError(f"model.lora: the loaded adapter is {stored.peft_type.value}, not LoRA.")
    targets = [*(stored.target_modules or ()), *(stored.target_parameters or ())]
    tied = getattr(stored, "modules_to_tie", None) or ()
    whole = _last_names([*(stored.modules_to_save or ()), *tied])
    for key, wanted, found in (
        ("rank", lora.rank, stored.r),
        ("alpha", lora.alpha, stored.lora_alpha),
        ("targets", _last_names(lora.targets or ()), _last_names(targets)),
        ("modules", _last_names(lora.modules) | whole, whole),
    ):
        if wanted and wanted != found:
            raise UsageError(
                f"model.lora.{key}: the loaded adapter goes on training, and it has "
                f"{found or 'none'}, not {wanted}. Set that value, or remove model.lora to merge "
                "the adapter."
            )


def require_no_shared_table(model: Any, modules: list[str]) -> None:
    for path in _find_shared_tables(model) if modules else ():
        if is_named(path, modules):
            raise UsageError(
                f"model.lora.modules: {path} has the embedding that the encoder and the decoder "
                "share, which an adapter cannot hold whole. Remove it, since added tokens train "
                "without it, or remove model.lora to train the whole model."
            )


def is_named(path: str, names: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names)


def _has(name: str, marks: Iterable[str]) -> bool:
    return any(mark in name for mark in marks)


def _last_names(paths: Iterable[str]) -> set[str]:
    names = {path.rpartition(".")[2] for path in paths}
    return names - {_FUSED} | _HALVES if _FUSED in names else names


def _match_targets(names: list[str], paths: set[str], bypassed: set[str]) -> set[str]:
    # Experts hold the two halves of their gated unit in one weight.
    fused = {path for path in paths if is_named(path, [_FUSED]) and _HALVES.issubset(names)}
    targets = set(fused)
    for name in names:
        matches = {path for path in paths if is_named(path, [name])}
        if not matches and not (fused and name in _HALVES):
            known = sorted({path.rpartition(".")[2] for path in paths - bypassed})
            raise UsageError(f"model.lora.targets: no layer {name!r}. {suggest(name, known)}")
        if matches and matches <= bypassed:
            raise UsageError(
                f"model.lora.targets: a Mamba layer's kernels read the weight of {name!r} "
                "directly, so an adapter on it would do nothing. Name in_proj."
            )
        targets |= matches - bypassed
    return targets


def _find_bypassed(modules: dict[str, nn.Module]) -> set[str]:
    """Find the linear layers that a Mamba mixer does not call: all but its input projection."""
    return {
        f"{path}.{name}"
        for path, module in modules.items()
        if hasattr(module, "A_log") and _has(type(module).__name__, ("Mamba", "Mixer"))
        for name, _ in module.named_children()
        if name != "in_proj"
    }


def _table_paths(model: Any) -> list[str]:
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return [path for path, module in model.named_modules() if module in tables]


def _find_shared_tables(model: Any) -> list[str]:
    """Find the modules on the embedding's weight, if several of them look tokens up, as in T5."""
    table = model.get_input_embeddings().weight
    found = {path: m for path, m in model.named_modules() if m._parameters.get("weight") is table}
    return list(found) if sum(isinstance(m, nn.Embedding) for m in found.values()) > 1 else []


def _find_whole_modules(model: Any, names: list[str]) -> list[str]:
    found = {
        path: module
        for path, module in model.named_modules()
        if any(True for _ in module.parameters())
    }
    for name in names:
        if not any(is_named(path, [name]) for path in found):
            known = sorted({path.rpartition(".")[2] for path in found})
            raise UsageError(f"model.lora.modules: no module {name!r}. {suggest(name, known)}")
    paths = [path for path in found if is_named(path, names)]
    for path in paths:
        if isinstance(found[path], nn.ModuleList):
            raise UsageError(f"model.lora.modules: {path} is a list. Name the modules inside it.")
        if not all(weight.is_floating_point() for weight in found[path].parameters()):
            raise UsageError(f"model.lora.modules: {path} is quantised, so it cannot train whole.")
    return [path for path in paths if not any(path.startswith(f"{outer}.") for outer in paths)]
