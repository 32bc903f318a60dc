"""The three ways to train: everything, the top blocks, or adapters."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from onetrunk.core.errors import UsageError, suggest
from onetrunk.model.config import LoraConfig, ModelConfig
from onetrunk.model.footprint.tracing import is_hollow
from onetrunk.model.network.anatomy import Anatomy


def has_adapter(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def without_wrapper(model: Any) -> Any:
    """Return the transformers model inside a peft model, its adapter layers included."""
    return model.get_base_model() if has_adapter(model) else model


def choose_trainable(model: Any, anatomy: Anatomy, settings: ModelConfig) -> Any:
    """Sets `requires_grad` throughout, and returns the model in the form in which it is saved."""
    inner = without_wrapper(model)
    blocks = inner.get_submodule(anatomy.blocks)
    parts = top_blocks(blocks, settings.top_layers) if settings.top_layers else [inner]
    if settings.lora is None:
        model = model.merge_and_unload() if has_adapter(model) else model
        parts += [inner.get_submodule(path) for path in anatomy.after_blocks]
        chosen = [parameter for part in parts for parameter in part.parameters()]
    else:
        if has_adapter(model):
            _require_same_adapter(model.active_peft_config, settings.lora)
        else:
            task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
            model = add_adapter(model, parts, settings.lora, task, settings.revision)
        chosen = [p for part in parts for name, p in part.named_parameters() if "lora_" in name]
        if not chosen:
            raise UsageError("model.top_layers: the loaded adapter has no weights in those blocks.")
    model.requires_grad_(False)
    for parameter in chosen:
        parameter.requires_grad_(True)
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
            "model.name: this model already holds adapter layers, as after a LoRA run. Pass the "
            "peft model around it (trainer.model), or load the model again."
        )


def add_adapter(
    model: Any,
    parts: list[nn.Module],
    lora: LoraConfig,
    task: str | None = None,
    revision: str | None = None,
) -> Any:
    import peft  # slow to import, and most runs do without

    inside = {module for part in parts for module in part.modules()}
    layers = {
        path: module
        for path, module in model.named_modules()
        if module in inside
        and isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
    }
    targets = set() if lora.targets else set(layers)
    for target in lora.targets or ():
        matches = {path for path in layers if f".{path}".endswith(f".{target}")}
        if not matches:
            names = sorted({path.rpartition(".")[2] for path in layers})
            raise UsageError(f"model.lora.targets: no layer {target!r}. {suggest(target, names)}")
        targets |= matches
    config = peft.LoraConfig(
        task_type=task,
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,  # type: ignore[arg-type]
        target_modules=sorted(targets),
        fan_in_fan_out=any(isinstance(layers[path], Conv1D) for path in targets),
    )
    return peft.get_peft_model(model, config, revision=revision, low_cpu_mem_usage=is_hollow(model))


def _require_same_adapter(stored: Any, lora: LoraConfig) -> None:
    if stored.peft_type != "LORA":
        raise UsageError(f"model.lora: the loaded adapter is {stored.peft_type.value}, not LoRA.")
    names = {target.rpartition(".")[2] for target in stored.target_modules or ()}
    asked = lora.targets and {target.rpartition(".")[2] for target in lora.targets}
    for key, wanted, found in (
        ("rank", lora.rank, stored.r),
        ("alpha", lora.alpha, stored.lora_alpha),
        ("targets", asked, names),
    ):
        if wanted is not None and wanted != found:
            raise UsageError(
                f"model.lora.{key}: the loaded adapter goes on training, and it has {found}, not "
                f"{wanted}. Set that value, or remove model.lora to merge the adapter."
            )
