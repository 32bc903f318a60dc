"""Frozen weights in 4 or 8 bits, by bitsandbytes, and checkpoints that are stored quantised."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from onetrunk.core.errors import UsageError
from onetrunk.core.ops.precision import Numerics, Quantization
from onetrunk.core.versions import require_extra
from onetrunk.model.loading import hub
from onetrunk.model.loading.lora import is_named

# NF4 has an 8-bit scale for every 64 weights, and an fp32 scale for every 256 of those.
BYTES_A_WEIGHT = {"nf4": 1 / 2 + 1 / 64 + 4 / (64 * 256), "int8": 1.0}


# transformers can unpack these as it loads them, and has no kernels that train through them.
_UNPACKED = ("mxfp4", "fp8", "compressed-tensors", "metal")


class StoredQuantization:
    """How a checkpoint is quantised already."""

    def __init__(self, key: str, name: str, config: Any) -> None:
        self._settings = config if isinstance(config, dict) else config.to_dict()
        method: Any = self._settings.get("quant_method", "bitsandbytes")
        self.method: str = getattr(method, "value", method)
        self.kind: Quantization | None = None  # in which it can stay
        if self.method == "bitsandbytes":
            require_extra(key, "bitsandbytes")
            self.kind = "int8" if self._settings.get("load_in_8bit") else "nf4"
        elif self.method not in _UNPACKED:
            raise UsageError(
                f"{key}: {name!r} is quantised by {self.method}, which onetrunk can neither train "
                "through nor unpack. Name the unquantised model, and set quantization to nf4."
            )

    def for_loading(self, numerics: Numerics) -> dict[str, Any]:
        if self.kind is None:
            return self._settings | {"dequantize": True, "run_compressed": False}
        compute = str(numerics.dtype).removeprefix("torch.")
        return self._settings | {"bnb_4bit_compute_dtype": compute, "llm_int8_threshold": 0.0}

    def finish_loading(self, model: Any, numerics: Numerics) -> None:
        """Unpack the model unless it is to stay quantised."""
        if self.kind and not numerics.quantization:
            model.dequantize(numerics.dtype)
            vars(model).pop("is_loaded_in_4bit", None)
            vars(model).pop("is_loaded_in_8bit", None)
        if not (self.kind and numerics.quantization):
            if not numerics.is_mixed:  # some unpack into bf16, whatever was asked for
                model.float()
            model._weight_conversions = None  # or saving would try to reverse the unpacking


def find_quantizable(model: Any, whole_modules: Sequence[str] = ()) -> dict[str, nn.Module]:
    """Find the linear layers to quantise: all but the heads, and those that train or need fp32."""
    head = set(hub.head_weights(model).values())
    for path, module in model.named_modules():
        head.update(module.parameters() if is_named(path, whole_modules) else ())
    sensitive = getattr(model, "_keep_in_fp32_modules", None) or ()
    return {
        path: layer
        for path, layer in _linear_layers(model)
        if layer.weight not in head
        and layer is not model.get_output_embeddings()
        and not any(part in path.split(".") for part in sensitive)
    }


def quantization_config(
    hollow: Any, numerics: Numerics, whole_modules: Sequence[str]
) -> BitsAndBytesConfig:
    """Build the bitsandbytes config from `hollow`, the model without its weights."""
    chosen = find_quantizable(hollow, whole_modules)
    return BitsAndBytesConfig(
        load_in_4bit=numerics.quantization == "nf4",
        load_in_8bit=numerics.quantization == "int8",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=numerics.dtype,
        # Outliers are found over a whole batch, which would make a row depend on its neighbours.
        llm_int8_threshold=0.0,
        llm_int8_skip_modules=[path for path, _ in _linear_layers(hollow) if path not in chosen],
    )


def build_shell(model: Any) -> Any:
    """Build the same model on the meta device, through which to save dense weights."""
    config = deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return type(model)(config)


def dequantize_weight(layer: Any, like: nn.Module) -> Tensor:
    """Dequantise a layer's weight into the layout of its unquantised counterpart."""
    from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant

    packed = layer.weight
    if packed.dtype == torch.int8:  # the scales move to the layer in its first pass
        scales = layer.state.SCB if packed.SCB is None else packed.SCB
        weight = int8_vectorwise_dequant(packed.data, scales)
    else:
        weight = dequantize_4bit(packed.data, packed.quant_state)
    return weight.T if isinstance(like, Conv1D) else weight


def _linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((path, m) for path, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D))
