"""On-policy distillation: the student samples, and moves towards a teacher at those tokens."""

import os
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from onetrunk.core.config_base import PathText
from onetrunk.core.ops.advantages import masked, ratio_of
from onetrunk.core.types import Mask, Metrics, Outputs, Terms
from onetrunk.engine.config import FrozenModelConfig
from onetrunk.methods.base import Targets
from onetrunk.methods.online import Experience, OnlineConfig, OnlineMethod, Reads


class TeacherConfig(FrozenModelConfig):
    model: PathText
    """A hub id, or the folder of a model or a run. It needs the student's tokenizer."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str | os.PathLike) else value


class DistillConfig(OnlineConfig):
    learns_from_rewards = False
    default_lr = {"full": 5e-5, "top_layers": 1e-4, "lora": 3e-4}

    name: Literal["distill"]
    teacher: TeacherConfig
    """The model to learn from: its name, or a section."""
    loss: Literal["kl", "sampled"] = "kl"
    """`kl` is the KL to the teacher over the whole vocabulary. `sampled` estimates its gradient
    from the tokens that were drawn, which is noisier and keeps less of the teacher."""
    update_epochs: PositiveInt = 1

    def build(self) -> "Distill":
        return Distill(self)

    @model_validator(mode="after")
    def _has_no_scores(self) -> Self:
        self.refuse_keys(["unfinished_penalty"], "distill")
        return self


class Distill(OnlineMethod):
    reads = Reads()

    def __init__(self, config: DistillConfig) -> None:
        self.config = config
        self.imitates = config.loss == "kl"
        self.needs_teacher = "logits" if config.loss == "kl" else "logprobs"

    @cached_property
    def needs_reference(self) -> bool:
        return False

    @cached_property
    def is_tokenwise(self) -> bool:
        return self.config.is_bundled

    def targets(self, experience: Experience) -> tuple[Targets, Metrics]:
        if experience.teacher_logprobs is None:
            return {}, {}
        rollouts = experience.rollouts
        # Neither side is renormalised over an allowed set, so a perfect student is left alone.
        lead = experience.teacher_logprobs - rollouts.unrestricted_logprobs
        return {"logprobs": rollouts.logprobs, "advantages": masked(lead, experience.mask)}, {}

    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms:
        if outputs.teacher_kl is not None:
            return Terms(outputs.teacher_kl, mask, {"teacher_kl": outputs.teacher_kl})
        ratio = ratio_of(outputs.logprobs - targets["logprobs"])
        return Terms(-ratio * targets["advantages"], mask, {"teacher_kl": -targets["advantages"]})
