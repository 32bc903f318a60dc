"""The `model` section."""

import os
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PlainValidator, PositiveFloat, PositiveInt, model_validator
from torch import nn

from onetrunk.ops.precision import Numerics, Precision, Quantization
from onetrunk.section import Section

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
    alpha: PositiveFloat | None = None  # twice the rank
    targets: Annotated[list[str], Field(min_length=1)] | None = None  # every linear layer


class ModelConfig(Section):
    name: NameOrObject
    tokenizer: NameOrObject | None = None
    revision: str | None = None
    load_kwargs: dict[str, Any] = {}
    random_init: bool = False
    top_layers: PositiveInt | None = None
    lora: LoraConfig | None = None
    precision: Precision = "auto"
    quantization: Quantization | None = None

    @property
    def way_of_training(self) -> str:
        return "lora" if self.lora else "top_layers" if self.top_layers else "full"

    def numerics(self, device: torch.device) -> Numerics:
        return Numerics.of(device, self.precision, self.quantization)

    @model_validator(mode="before")
    @classmethod
    def _from_a_bare_model(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | os.PathLike | nn.Module) else value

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
