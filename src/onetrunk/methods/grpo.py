"""Group relative policy optimisation, with the options of Dr. GRPO, DAPO, GSPO and CISPO."""

from typing import Any, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from onetrunk.core.ops.advantages import above_group, count_in_groups, k3, masked, ratio_of
from onetrunk.core.types import Mask, Outputs, PerToken, Terms
from onetrunk.methods.base import Targets
from onetrunk.methods.online import Experience
from onetrunk.methods.policy_gradient import ClippedConfig, PolicyGradient

_LEAST_DEVIATION = 1e-4
# A mean over a response's tokens moves far less than one token's ratio.
_GSPO_CLIP = {"ratio_clip": 3e-4, "ratio_clip_high": 4e-4}


class GRPOConfig(ClippedConfig):
    name: Literal["grpo"]
    samples_per_prompt: PositiveInt = 8
    update_epochs: PositiveInt = 1
    loss: Literal["clipped", "gspo", "cispo"] = "clipped"
    """`gspo` clips one ratio for a response, by default to -3e-4 and +4e-4. `cispo` caps a token's
    weight and keeps its gradient."""
    ratio_cap: PositiveFloat = 5.0
    """The largest weight of a token under `cispo`."""
    scale_advantages: bool = True
    """Divide by the group's standard deviation, which has G - 1 degrees of freedom for G scores."""
    loss_divisor: Literal["tokens", "constant", "sequences"] = "tokens"
    """The batch's response tokens, or its sequences times `generation.max_new_tokens`. `sequences`,
    the default under `gspo`, takes the mean of each response's own mean."""
    resample_rounds: NonNegativeInt = 0
    """Tied groups are replaced with groups for other prompts, up to so many times a step."""

    @property
    def compares_samples(self) -> bool:
        return True

    @property
    def redraws(self) -> int:
        return self.resample_rounds

    def build(self) -> "GRPO":
        return GRPO(self)

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_gspo(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and given.get("loss") == "gspo"):
            return given
        clip = {} if "ratio_clip" in given else _GSPO_CLIP
        return {"loss_divisor": "sequences", **clip, **given}

    @model_validator(mode="after")
    def _loss_reads_its_bounds(self) -> Self:
        idle = ("ratio_clip", "ratio_clip_high") if self.loss == "cispo" else ("ratio_cap",)
        self.refuse_keys(idle, f"loss: {self.loss}")
        return self


class GRPO(PolicyGradient[GRPOConfig]):
    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config)
        self.reads = self.reads._replace(unrestricted=config.kl.coef > 0)
        self.multiplies_ratios = config.loss == "gspo"

    def _targets(self, experience: Experience, scores: PerToken) -> Targets:
        group, scored = self.config.samples_per_prompt, experience.scores.scored
        advantages = above_group(scores.sum(-1), scored, group)
        if self.config.scale_advantages:
            # Unscored samples stand at the mean, so they only add degrees of freedom.
            freedom = (count_in_groups(scored, group) - 1).clamp(min=1) / (group - 1)
            deviation = advantages.std(-1, keepdim=True) / freedom.sqrt()
            advantages = advantages / (deviation + _LEAST_DEVIATION)
        advantages = advantages.view(-1, 1)
        if experience.reference_logprobs is None:
            return {"advantages": advantages}
        return {
            "advantages": advantages,
            "reference": experience.reference_logprobs,
            "kl_coef": torch.full_like(advantages, self._kl_coef),
        }

    def divisor(self, mask: Mask, max_new_tokens: int) -> Tensor | int:
        if self.config.loss_divisor == "tokens":
            return mask.sum()
        return len(mask) * (max_new_tokens if self.config.loss_divisor == "constant" else 1)

    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms:
        policy_loss, clipped = self._policy_loss(outputs.logprobs, targets, mask)
        loss, logged = policy_loss, {"policy_loss": policy_loss, "clip_fraction": clipped}
        if outputs.unrestricted_logprobs is not None:
            logged["kl_loss"] = k3(outputs.unrestricted_logprobs - targets["reference"])
            loss = loss + targets["kl_coef"] * logged["kl_loss"]
        terms = self._terms(loss, outputs, targets, mask, **logged)
        if self.config.loss_divisor == "sequences":
            return terms._replace(loss=terms.loss / _lengths(mask))
        return terms

    def _policy_loss(
        self, logprobs: PerToken, targets: Targets, mask: Mask
    ) -> tuple[PerToken, PerToken]:
        """Return each token's loss, and 1 where its ratio is out of bounds."""
        config, advantages = self.config, targets["advantages"]
        log_ratio = logprobs - targets["logprobs"]
        if config.loss == "cispo":
            ratio, cap = ratio_of(log_ratio.detach()), config.ratio_cap
            weights = masked(ratio.clamp(max=cap), mask)
            return -weights * advantages * logprobs, (ratio > cap).float()
        if config.loss == "gspo":
            mean = masked(log_ratio, mask).sum(-1, keepdim=True) / _lengths(mask)
            log_ratio = mean.expand_as(mask)
        return config.surrogate(log_ratio, advantages)


def _lengths(mask: Mask) -> Tensor:
    return mask.sum(-1, keepdim=True).clamp(min=1)
