"""The `optimizer` and `memory` sections."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from onetrunk.section import Section

Decay = Annotated[float, Field(ge=0, lt=1)]
Schedule = Literal["constant", "linear", "cosine"]


class OptimizerConfig(Section):
    lr: NonNegativeFloat | None = None  # by the method and the way of training
    value_head_lr_scale: NonNegativeFloat = 10.0
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    schedule: Schedule | None = None  # by the method
    warmup_steps: NonNegativeInt = 0


class MemoryConfig(Section):
    """How work is split. None of it changes the result beyond rounding."""

    sampling_tokens: PositiveInt | Literal["auto"] = "auto"
    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    head_tokens: PositiveInt | Literal["auto"] = "auto"
    cache_frozen: bool | Literal["auto"] = "auto"
