"""The `optimizer`, `memory` and `distributed` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from onetrunk.section import PathText, Section

Decay = Annotated[float, Field(ge=0, lt=1)]
Schedule = Literal["constant", "linear", "cosine"]
Idle = Literal["rewards", "reference", "mask_policy", "optimizer", "weights"]
EngineKind = Literal["none", "ddp", "zero1", "zero2", "fsdp", "zero3"]

_LEAST_SIZE = 2**20


def _size(value: Any) -> Any:
    if value == "auto":
        return value
    try:
        size = int(TypeAdapter(ByteSize).validate_python(value))
    except (ValidationError, OverflowError):
        size = 0
    if size < _LEAST_SIZE:
        raise ValueError(f"should be auto or a size such as 6GiB or 500MB, but is {value!r:.60}")
    return size


Size = Annotated[int | Literal["auto"], PlainValidator(_size)]


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw_8bit"] = "adamw"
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

    limit: Size = "auto"
    host_limit: Size = "auto"
    sampling_tokens: PositiveInt | Literal["auto"] = "auto"
    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    head_tokens: PositiveInt | Literal["auto"] = "auto"
    share_prompts: bool | Literal["auto"] = "auto"
    cache_frozen: bool | Literal["auto"] = "auto"
    checkpointing: bool | Literal["auto"] = "auto"
    keep_gathered: bool | Literal["auto"] = "auto"
    offload: list[Idle] | Literal["auto"] = "auto"

    @property
    def by_hand(self) -> dict[str, Any]:
        """The choices that are not left to the planner."""
        return {key: value for key, value in self if value != "auto" and "limit" not in key}


class DistributedConfig(Section):
    processes: PositiveInt = 1  # a launcher's count takes the place of 1
    engine: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    zero_stage: Literal["auto", 1, 2, 3] = "auto"
    deepspeed_config: PathText | None = None
    timeout: Annotated[float, Field(ge=1)] = 600  # seconds

    @property
    def asks_for_deepspeed(self) -> bool:
        is_named = self.engine == "deepspeed"
        return is_named or self.zero_stage != "auto" or self.deepspeed_config is not None

    @model_validator(mode="after")
    def _names_one_engine(self) -> Self:
        if self.asks_for_deepspeed and self.engine in ("ddp", "fsdp"):
            raise ValueError(f"zero_stage and deepspeed_config are not for {self.engine}")
        return self
