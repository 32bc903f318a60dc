"""The `optimizer`, `memory`, `speed` and `distributed` sections, and where a model runs."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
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

from onetrunk.core.config_base import PathText, Section
from onetrunk.core.ops.precision import Precision, Quantization
from onetrunk.model.config import ModelConfig

Decay = Annotated[float, Field(ge=0, lt=1)]
Schedule = Literal["constant", "linear", "cosine"]
Idle = Literal["rewards", "reference", "mask_policy", "optimizer", "weights"]
EngineKind = Literal["none", "ddp", "zero1", "zero2", "fsdp", "zero3"]

_LEAST_SIZE = 2**20


def _parse_size(value: Any) -> Any:
    if value == "auto":
        return value
    try:
        size = int(TypeAdapter(ByteSize).validate_python(value))
    except (ValidationError, OverflowError):
        size = 0
    if size < _LEAST_SIZE:
        raise ValueError(f"should be auto or a size such as 6GiB or 500MB, but is {value!r:.60}")
    return size


Size = Annotated[int | Literal["auto"], PlainValidator(_parse_size)]


def _check_device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise ValueError(f"should be cpu, cuda or a GPU such as cuda:1, but is {name!r}")
    return name


class FrozenModelConfig(Section):
    """A model beside the policy that never trains, such as a reward model or a teacher."""

    model: PathText
    device: Annotated[str, AfterValidator(_check_device)] | None = None
    """`cpu`, `cuda` or a GPU such as `cuda:1`; by default the policy's. With several processes, one
    copy there serves all."""
    precision: Precision | None = None
    """By default `model.precision`. What it gives is fp32."""
    quantization: Quantization | None = None
    """For its linear layers, with bitsandbytes."""
    trust_remote_code: bool = False
    """Lets the model's own code run."""

    @property
    def settings(self) -> ModelConfig:
        trust = {"trust_remote_code": self.trust_remote_code}
        return ModelConfig(name=self.model, quantization=self.quantization, load_kwargs=trust)


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw_8bit"] = "adamw"
    """Fused AdamW, or that of bitsandbytes with a quarter of the state."""
    lr: NonNegativeFloat | None = None
    """The learning rate. Its default depends on the method and on what trains."""
    value_head_lr_scale: NonNegativeFloat = 10.0
    """A value head, a reward head and ILQL's heads learn at this multiple of `lr`."""
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    """How slowly the means of the gradient and of its square change."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator of an update."""
    weight_decay: NonNegativeFloat = 0.0
    """For matrices, except those of the heads above."""
    max_grad_norm: PositiveFloat | None = 1.0
    """A longer gradient is scaled down to this. `null` turns clipping off."""
    schedule: Schedule | None = None
    """Its default depends on the method. `linear` and `cosine` reach 0 just after the last step."""
    warmup_steps: NonNegativeInt = 0
    """Counts steps of the run, not optimizer steps."""


class MemoryConfig(Section):
    """How work is split. None of it changes the result beyond rounding."""

    limit: Size = "auto"
    """The device's peak, in bytes or as in `6GiB`; on a CPU, the process's. `auto` is what is free,
    within the container's limit, and a run never counts on more than that."""
    host_limit: Size = "auto"
    """The same for host memory beside a GPU."""
    sampling_tokens: PositiveInt | Literal["auto"] = "auto"
    """Prompt and new tokens of the rows that are sampled together. It sizes the cache. A prompt
    counts once for the samples or beams that share it."""
    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    """Tokens in one pass, with any padding. A longer sequence or pair goes alone. A shared prompt
    counts once, and an eighth of it for each row."""
    head_tokens: PositiveInt | Literal["auto"] = "auto"
    """Positions whose logits exist at once, outside sampling."""
    share_prompts: bool | Literal["auto"] = "auto"
    """Read a prompt once for all its responses, in the reference pass and the update. `auto` does
    so unless prompts are under about a twentieth of the work. Sampling always does."""
    cache_frozen: bool | Literal["auto"] = "auto"
    """Keep the output of frozen blocks or a frozen encoder for the whole step."""
    checkpointing: bool | Literal["auto"] = "auto"
    """Keep only each block's input, and run the block again in the backward pass."""
    sampling_copy: bool | Literal["auto"] = "auto"
    """Sample from a copy of the blocks' layers that train, with adapters merged in, and on a CPU in
    the layout that its products read fastest. Sharded weights have none."""
    keep_gathered: bool | Literal["auto"] = "auto"
    """Gather sharded weights once for a step's sampling, not for each token."""
    offload: list[Idle] | Literal["auto"] = "auto"
    """What waits in host memory while it is idle. `weights` is for sharded ones only."""

    @property
    def by_hand(self) -> dict[str, Any]:
        """The choices that are not left to the planner."""
        return {key: value for key, value in self if value != "auto" and "limit" not in key}


class SpeedConfig(Section):
    """Each path is checked against the plain one at the start. A failure gives a notice."""

    cuda_graphs: bool = True
    """On a GPU, replay the step that samples a token as a CUDA graph. Beam search and sharded
    weights do without."""
    compile: bool = False
    """In decoding and the update, run the blocks' feed-forward layers and norms through
    `torch.compile`. It needs a C++ compiler, or Triton on a GPU, and adds a minute or so."""


class DistributedConfig(Section):
    processes: PositiveInt = 1
    """So many are started on this machine, one for each GPU. Under a launcher, leave it at 1 or
    give the launcher's count."""
    engine: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    """`fsdp` is FSDP2, and `deepspeed` needs the extra of that name. A named engine also runs a
    single process."""
    zero_stage: Literal["auto", 1, 2, 3] = "auto"
    """DeepSpeed's stage. A number implies that engine."""
    deepspeed_config: PathText | None = None
    """A DeepSpeed JSON file. It implies that engine."""
    timeout: Annotated[float, Field(ge=1)] = 600
    """Seconds without progress after which a stalled process is named."""

    @property
    def asks_for_deepspeed(self) -> bool:
        is_named = self.engine == "deepspeed"
        return is_named or self.zero_stage != "auto" or self.deepspeed_config is not None

    @model_validator(mode="after")
    def _names_one_engine(self) -> Self:
        if self.asks_for_deepspeed and self.engine in ("ddp", "fsdp"):
            raise ValueError(f"zero_stage and deepspeed_config are not for {self.engine}")
        return self
