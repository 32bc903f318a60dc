"""What the loop asks of a method."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from onetrunk.decode.config import MaskConfig
from onetrunk.section import Section
from onetrunk.types import Example, Mask, Metrics, Outputs, PerToken, Rollouts, Scores

# Tensors with a row for each rollout. The loop hands the loss those of one micro-batch.
Targets = Mapping[str, Tensor]


def _default_batch_size(values: dict[str, Any]) -> int:
    """About 16, in whole groups of a prompt's samples."""
    group = values["samples_per_prompt"]
    return min(max(16 // group, 1) * group, values["rollouts"])


class MethodConfig(Section):
    # Keys of other sections that mean nothing to the method, and are therefore refused.
    unused_keys: ClassVar[tuple[str, ...]] = ()
    default_lr: ClassVar[dict[str, float]]  # by the way of training
    default_schedule: ClassVar[str]


class OfflineConfig(MethodConfig):
    default_schedule = "linear"

    batch_size: PositiveInt = 16


class OnlineConfig(MethodConfig):
    unused_keys = ("run.epochs",)
    default_lr = {"full": 1e-5, "top_layers": 3e-5, "lora": 1e-4}
    default_schedule = "constant"

    rollouts: PositiveInt = 64
    samples_per_prompt: PositiveInt = 1
    batch_size: PositiveInt = Field(default_factory=_default_batch_size)
    update_epochs: PositiveInt = 2

    @property
    def token_mask(self) -> MaskConfig | None:
        """How a lagging copy of the policy restricts sampling, if one does."""
        return None

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.rollouts % self.samples_per_prompt:
            raise ValueError(
                f"rollouts ({self.rollouts}) should be a multiple of samples_per_prompt "
                f"({self.samples_per_prompt})"
            )
        if self.batch_size > self.rollouts:
            raise ValueError(f"batch_size ({self.batch_size}) is above rollouts ({self.rollouts})")
        return self


class Experience(NamedTuple):
    """All of a step's rollouts, so that statistics over them need no communication."""

    rollouts: Rollouts
    scores: Scores
    reference_logprobs: PerToken
    values: PerToken
    kl: float  # nats a sequence, as logged


class Terms(NamedTuple):
    """Unreduced. The loop sums them under the mask and divides once for the optimizer step."""

    loss: Tensor
    mask: Tensor
    logged: Mapping[str, Tensor]


class OnlineMethod(Protocol):
    needs_entropy: bool

    def targets(self, experience: Experience) -> tuple[Targets, Metrics]:
        """Called once a step, before any update."""

    def divisor(self, mask: Mask) -> Tensor:
        """What the summed terms of one optimizer batch are divided by."""

    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms: ...

    def should_stop(self, logged: Metrics) -> bool:
        """Whether to drop this batch's gradient and end the step's updates."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class OfflineMethod(Protocol):
    def pieces(self, batch: Sequence[Example]) -> Sequence[Example]:
        """The batch as the smallest groups of texts that must share a micro-batch."""

    def divisor(self, batch: Sequence[Example]) -> int:
        """What the summed terms of one optimizer batch are divided by."""

    def terms(self, model: Any, pieces: Sequence[Example]) -> Terms: ...
