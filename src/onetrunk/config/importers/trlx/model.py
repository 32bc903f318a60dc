"""trlX's `model` and `tokenizer` sections."""

from collections.abc import Mapping
from typing import Any

from onetrunk.config.importers.conversion import Keys, drop_empty

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "auto": "auto"}
_QUANTIZATIONS = {"load_in_8bit": "int8", "load_in_4bit": "nf4"}


def convert_model(model: Keys, tokenizer: Keys) -> dict[str, Any]:
    model.require("model_path")
    name = model.value("model_path")
    # Early configs have the tokenizer among the model's keys.
    owner = tokenizer if "tokenizer_path" in tokenizer else model
    tokenizer_name = owner.value("tokenizer_path", name)
    tokenizer.section("tokenizer_extra_configs")
    model.needless("model_arch_type", "the model says what kind it is")
    lora = _convert_lora(model)
    return drop_empty(
        name=name,
        tokenizer=None if tokenizer_name == name else tokenizer_name,
        top_layers=_count_top_layers(model, has_adapter=bool(lora)),
        lora=lora,
        **_convert_loading(model.section("model_extra_configs"), has_adapter=bool(lora)),
    )


def _count_top_layers(model: Keys, has_adapter: bool) -> int | None:
    layers = model.count("num_layers_unfrozen", -1, least=-1)
    if has_adapter and layers >= 0:
        model.needless("num_layers_unfrozen", "trlX ignores it beside a peft_config")
    elif layers == 0:
        model.note("num_layers_unfrozen", "raised to 1, the fewest layers that onetrunk trains")
    return None if has_adapter or layers < 0 else max(layers, 1)


def _convert_lora(model: Keys) -> dict[str, Any] | None:
    config = model.value("peft_config")
    if config is None:
        return None
    if not isinstance(config, Mapping) and hasattr(config, "to_dict"):
        usual = type(config)().to_dict()
        own = {key: value for key, value in config.to_dict().items() if value != usual.get(key)}
        model.replace("peft_config", own | {"peft_type": config.peft_type})
    peft = model.section("peft_config")
    kind = peft.value("peft_type", "LORA")
    if str(kind := getattr(kind, "value", kind)).upper() != "LORA":
        peft.refuse(
            "peft_type",
            f"{kind} is not supported. LoRA is its replacement, as for prompt and prefix tuning: "
            "make peft_config {peft_type: LORA, r: 8}",
        )
    peft.needless("task_type", "the model says what kind it is")
    peft.lost("lora_dropout", "dropout is always off")
    targets = peft.value("target_modules")
    if targets is None or isinstance(targets, str):
        if targets != "all-linear":
            peft.note("target_modules", "without a list of names, every linear layer is adapted")
        targets = []
    elif not isinstance(targets, list | tuple | set):
        peft.refuse("target_modules", "should be a list of names")
    return drop_empty(
        rank=peft.count("r", 8),
        alpha=peft.number("lora_alpha", 8),
        targets=sorted(targets, key=str),
    )


def _convert_loading(extra: Keys, has_adapter: bool) -> dict[str, Any]:
    """Convert the keywords for `from_pretrained`, some of which have keys of their own."""
    section: dict[str, Any] = {"revision": extra.value("revision"), "load_kwargs": {}}
    for name in extra:
        if name in ("dtype", "torch_dtype") and name in extra:
            extra.replace(name, str(extra.peek(name)).removeprefix("torch."))
            section["precision"] = extra.choice(name, _PRECISIONS, "auto")
        elif name in _QUANTIZATIONS and has_adapter:
            if extra.switch(name, False):
                section["quantization"] = _QUANTIZATIONS[name]
        elif name in (*_QUANTIZATIONS, "quantization_config"):
            extra.lost(name, "onetrunk quantises by model.quantization, under model.lora")
        elif name == "device_map":
            extra.lost(name, "onetrunk places the model. See distributed.processes")
        elif name in ("token", "use_auth_token"):
            extra.lost(name, "configs get shared. Set HF_TOKEN in the environment")
        elif name != "revision" and extra.value(name) is not None:
            section["load_kwargs"][name] = extra.value(name)
    return section
