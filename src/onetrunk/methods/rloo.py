"""REINFORCE leave-one-out: a response is one action, and its siblings are its baseline."""

from typing import Literal

from pydantic import PositiveInt

from onetrunk.core.ops.advantages import above_group, count_in_groups, last_token, masked
from onetrunk.core.types import Mask, Outputs, PerToken, Terms
from onetrunk.methods.base import Targets
from onetrunk.methods.online import Experience
from onetrunk.methods.policy_gradient import ClippedConfig, PolicyGradient


class RLOOConfig(ClippedConfig):
    name: Literal["rloo"]
    samples_per_prompt: PositiveInt = 4
    update_epochs: PositiveInt = 1

    @property
    def compares_samples(self) -> bool:
        return True

    def build(self) -> "RLOO":
        return RLOO(self)


class RLOO(PolicyGradient[RLOOConfig]):
    multiplies_ratios = True

    def _targets(self, experience: Experience, scores: PerToken) -> Targets:
        group, totals = self.config.samples_per_prompt, scores - self._kl_penalty(experience)
        scored = experience.scores.scored
        count = count_in_groups(scored, group)
        # The distance from the mean of the others.
        advantages = above_group(totals.sum(-1), scored, group) * count / (count - 1).clamp(min=1)
        return {"advantages": advantages.view(-1, 1)}

    def divisor(self, mask: Mask, max_new_tokens: int) -> int:
        return len(mask)

    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms:
        log_ratio = masked(outputs.logprobs - targets["logprobs"], mask).sum(-1, keepdim=True)
        loss, clipped = self.config.surrogate(log_ratio, targets["advantages"])
        once = masked(loss, last_token(mask))
        return self._terms(once, outputs, targets, mask, clip_fraction=clipped.expand_as(mask))
