"""The `model` section."""

import os
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PlainValidator, PositiveFloat, PositiveInt, PrivateAttr, model_validator
from torch import nn

from onetrunk.core.config_base import Section
from onetrunk.core.ops.precision import Numerics, Precision, Quantization

CriticKind = Literal["shared", "separate"]

_SET_ELSEWHERE = {
    "dtype": "use model.precision",
    "torch_dtype": "use model.precision",
    "quantization_config": "use model.quantization",
    "device_map": "the model is placed on one device",
    "revision": "use model.revision",
}


def _name_or_object(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and value:
        return os.fspath(value)
    if hasattr(value, "save_pretrained"):
        return value
    raise ValueError("should be a hub id, a folder or (in Python) a transformers object")


NameOrObject = Annotated[str | Any, PlainValidator(_name_or_object)]


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The adapters' inner width."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by alpha / rank. By default, twice the rank."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """Layer names, such as `[q_proj, v_proj]`. By default, every linear layer but the head, and
    the experts of a mixture."""
    modules: list[str] = []
    """Modules that train whole beside the adapters, such as `[embed_tokens, lm_head]`."""


class ModelConfig(Section):
    name: NameOrObject
    """A hub id, or the folder of a model, an adapter or a run; `runs/NAME` is never asked of the
    hub. In Python also a loaded model, which is trained in place. A `PeftModel` trains its
    adapter, unless `lora` is set to None."""
    tokenizer: NameOrObject | None = None
    """A hub id, a folder or, in Python, a tokenizer. By default, the model's."""
    revision: str | None = None
    """A hub branch, tag or commit."""
    load_kwargs: dict[str, Any] = {}
    """Passed to `from_pretrained`, such as `attn_implementation`."""
    random_init: bool = False
    """Read only the model's config, and start from random weights."""
    top_layers: PositiveInt | None = None
    """Train only so many top decoder blocks and the final norm. Embeddings, head and encoder
    freeze."""
    lora: LoraConfig | None = None
    """Train adapters. With `top_layers`, in those blocks only."""
    precision: Precision = "auto"
    """`auto` is bf16 on a GPU that has it natively, and otherwise fp32."""
    quantization: Quantization | None = None
    """For the frozen linear layers under `lora`."""

    _is_legacy: bool = PrivateAttr(False)
    _added_ids: list[int] | None = PrivateAttr(None)

    @property
    def is_legacy(self) -> bool:
        """Whether it belongs to a run of the first release, whose model is set up as it was then.

        That has no adapters on experts, no new or trained token rows, no further end tokens,
        LongRoPE by the batch (in its classifiers too) and top layers that start rounded. Merging an
        adapter leaves a tied head tied. A vision-language checkpoint is loaded as a causal model,
        and all of that model trains.
        """
        return self._is_legacy

    def as_legacy(self, is_legacy: bool = True) -> Self:
        settings = self.model_copy()
        settings._is_legacy = is_legacy
        return settings

    @property
    def recorded_added_ids(self) -> list[int] | None:
        """The tokens that counted as added when the run began, if it is set up again."""
        return self._added_ids

    def with_added_ids(self, ids: list[int] | None) -> Self:
        settings = self.model_copy()
        settings._added_ids = ids
        return settings

    @property
    def way_of_training(self) -> str:
        return "lora" if self.lora else "top_layers" if self.top_layers else "full"

    def numerics(self, device: torch.device) -> Numerics:
        return Numerics.of(device, self.precision, self.quantization)

    @model_validator(mode="before")
    @classmethod
    def _from_a_bare_model(cls, value: Any) -> Any:
        value = {"name": value} if isinstance(value, str | os.PathLike | nn.Module) else value
        if isinstance(value, dict) and hasattr(value.get("name"), "get_base_model"):
            adapter = value["name"].active_peft_config
            return {"lora": {"rank": adapter.r} if adapter.peft_type == "LORA" else {}} | value
        return value

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for key in self.load_kwargs.keys() & _SET_ELSEWHERE.keys():
            raise ValueError(f"load_kwargs cannot set {key}: {_SET_ELSEWHERE[key]}")
        if not isinstance(self.load_kwargs.get("trust_remote_code", False), bool):
            raise ValueError(
                "load_kwargs.trust_remote_code should be true or false, without quotes"
            )
        if not isinstance(self.name, str) and (
            self.revision or self.load_kwargs or self.random_init
        ):
            raise ValueError("revision, load_kwargs and random_init do not apply to a loaded model")
        if self.quantization and (self.random_init or not isinstance(self.name, str)):
            raise ValueError("quantization applies to stored weights, so give a folder or a hub id")
        return self
