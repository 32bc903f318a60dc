"""What the methods that learn from their own samples have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor

from onetrunk.core.ops.advantages import above_group, fill_unscored, last_token
from onetrunk.core.types import (
    Mask,
    Metrics,
    Outputs,
    PerSequence,
    PerToken,
    Rollouts,
    Scores,
    Terms,
)
from onetrunk.methods.base import GUIDANCE_KEYS, HEAD_KEYS, MethodConfig, Targets
from onetrunk.sampling.config import MaskConfig


def _default_batch_size(values: dict[str, Any]) -> int:
    """Return about 16, in whole groups of a prompt's samples."""
    group = values["samples_per_prompt"]
    return min(max(16 // group, 1) * group, values["rollouts"])


class OnlineConfig(MethodConfig):
    unused_keys: ClassVar[tuple[str, ...]] = ("run.epochs", *GUIDANCE_KEYS, *HEAD_KEYS)
    default_lr = {"full": 1e-5, "top_layers": 3e-5, "lora": 1e-4}
    default_schedule = "constant"
    learns_from_rewards: ClassVar[bool] = True  # otherwise they only evaluate
    pace_key: ClassVar[str] = "optimizer.lr"  # what sets how far a step moves the policy

    rollouts: PositiveInt = 64
    """Sequences sampled in a step."""
    samples_per_prompt: PositiveInt = 1
    """It has to divide `rollouts`. A method that compares samples needs at least 2."""
    batch_size: PositiveInt = Field(default_factory=_default_batch_size)
    """Sequences in an optimizer step: by default about 16, and for `a2c` all. A prompt's samples
    stay together if this is a multiple of `samples_per_prompt`, as the default is."""
    update_epochs: PositiveInt = 2
    """Passes over a step's rollouts. A pass's last batch may be smaller."""
    unfinished_penalty: NonNegativeFloat = 0.0
    """Subtracted when a response reaches `max_new_tokens` without a stop."""

    @property
    def token_mask(self) -> MaskConfig | None:
        """How a lagging copy of the policy restricts sampling, if one does."""
        return None

    @property
    def compares_samples(self) -> bool:
        """Whether it learns from how a prompt's samples differ."""
        return False

    @property
    def redraws(self) -> int:
        """The most rounds in which groups with tied scores are resampled."""
        return 0

    def shaped(self, scores: Scores, rollouts: Rollouts, scale: float = 1.0) -> PerToken:
        """Clip and scale the scores, and penalise each response that did not stop.

        An unscored response gets its group's mean, which leaves a baseline where it would be
        without that response, even in a user's method that never reads `scores.scored`.
        """
        is_last = last_token(rollouts.mask)
        cut_off = is_last & ~rollouts.finished[:, None]
        shaped = self.clipped(scores) / scale - self.unfinished_penalty * cut_off
        filled = fill_unscored(shaped.sum(-1), scores.scored, self.samples_per_prompt)
        return shaped.where(scores.scored[:, None], filled[:, None] * is_last)

    def clipped(self, scores: Scores) -> PerToken:
        return scores.per_token

    def tied_groups(self, scores: Scores, rollouts: Rollouts) -> list[bool]:
        """Mark the groups in which no two scored samples differ."""
        totals = self.shaped(scores, rollouts).sum(-1)
        return above_group(totals, scores.scored, self.samples_per_prompt).eq(0).all(-1).tolist()

    @abstractmethod
    def build(self) -> "OnlineMethod": ...

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.rollouts % self.samples_per_prompt:
            raise ValueError(
                f"rollouts ({self.rollouts}) should be a multiple of samples_per_prompt "
                f"({self.samples_per_prompt})"
            )
        if self.batch_size > self.rollouts:
            raise ValueError(f"batch_size ({self.batch_size}) is above rollouts ({self.rollouts})")
        if self.compares_samples and self.samples_per_prompt == 1:
            raise ValueError("it compares a prompt's samples, so samples_per_prompt is at least 2")
        return self


class Experience(NamedTuple):
    """All of a step's rollouts, so that statistics over them need no communication."""

    rollouts: Rollouts
    scores: Scores
    reference_logprobs: PerToken | None  # if the method needs a reference
    values: PerToken | None  # if the method has a critic
    kl: float | None  # from the reference, in nats a sequence, as logged
    teacher_logprobs: PerToken | None = None  # if the method needs those

    @property
    def mask(self) -> Mask:
        """The tokens that are learned from, which are those of the scored rollouts."""
        return self.rollouts.mask & self.scores.scored[:, None]


class Reads(NamedTuple):
    """What a loss needs of the forward pass, beside the log-probs."""

    entropy: bool = False
    values: bool = False
    unrestricted: bool = False


class OnlineMethod(ABC):
    reads: Reads
    # Then the rounding gaps between sampling and training add up over a response.
    multiplies_ratios = False
    # Without a ratio to the sampler's probabilities, nothing in the loss makes up for those gaps.
    lacks_ratio = False
    # It learns from chosen samples as from data, so it does not matter what drew them.
    imitates = False
    # `logprobs` come in the experience, and `logits` give the loss its `teacher_kl`.
    needs_teacher: Literal["logprobs", "logits"] | None = None

    @cached_property
    def needs_reference(self) -> bool:
        return True

    @cached_property
    def is_tokenwise(self) -> bool:
        """Whether each token's term of the loss depends on that token's outputs alone."""
        return False

    @abstractmethod
    def targets(self, experience: Experience) -> tuple[Targets, Metrics]:
        """Compute the loss's targets and their metrics, once a step and before any update.

        At least one rollout is scored. The others never reach the loss or the divisor.
        """

    @abstractmethod
    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms: ...

    def counted(self, experience: Experience) -> PerSequence:
        """Mark the rollouts that reach the loss and the divisor. The others leave their batches."""
        return experience.scores.scored

    def chosen(self, targets: Targets, epoch: int) -> list[bool] | None:
        """Return which rollouts an epoch learns from, or None for all."""
        return None

    def has_gradient(self, targets: Targets) -> list[bool] | None:
        """Return which rollouts can have a loss or a gradient other than 0, or None for all.

        The others stay in their batches and count in the divisor, but skip the model.
        """
        return None

    def divisor(self, mask: Mask, max_new_tokens: int) -> Tensor | int:
        """Return the number by which an optimizer batch's summed loss is divided."""
        return mask.sum()

    def should_stop(self, logged: Metrics) -> bool:
        """Return whether to drop this batch's gradient and end the step's updates."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        assert not state
