"""Group relative policy optimisation, with the options of Dr. GRPO and DAPO."""

from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from onetrunk.core.ops.advantages import above_group, count_in_groups, k3
from onetrunk.core.types import Mask, Outputs, PerToken, Terms
from onetrunk.methods.base import Targets
from onetrunk.methods.online import Experience
from onetrunk.methods.policy_gradient import ClippedConfig, PolicyGradient

_LEAST_DEVIATION = 1e-4


class GRPOConfig(ClippedConfig):
    name: Literal["grpo"]
    samples_per_prompt: PositiveInt = 8
    update_epochs: PositiveInt = 1
    scale_advantages: bool = True
    """Divide by the group's standard deviation, which has G - 1 degrees of freedom for G scores."""
    loss_divisor: Literal["tokens", "constant"] = "tokens"
    """The batch's response tokens, or its sequences times `generation.max_new_tokens`."""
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


class GRPO(PolicyGradient[GRPOConfig]):
    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config)
        self.reads = self.reads._replace(unrestricted=config.kl.coef > 0)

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
        return mask.sum() if self.config.loss_divisor == "tokens" else len(mask) * max_new_tokens

    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms:
        log_ratio = outputs.logprobs - targets["logprobs"]
        policy_loss, clipped = self.config.surrogate(log_ratio, targets["advantages"])
        loss, logged = policy_loss, {"policy_loss": policy_loss, "clip_fraction": clipped}
        if outputs.unrestricted_logprobs is not None:
            logged["kl_loss"] = k3(outputs.unrestricted_logprobs - targets["reference"])
            loss = loss + targets["kl_coef"] * logged["kl_loss"]
        return self._terms(loss, outputs, targets, mask, **logged)
