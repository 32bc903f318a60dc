"""Reward-weighted regression: imitate a prompt's samples, each in proportion to exp(score)."""

from pydantic import PositiveFloat

from onetrunk.extend import OnlineConfig, OnlineMethod, Reads, Terms


class RWRConfig(OnlineConfig):
    samples_per_prompt: int = 8
    sharpness: PositiveFloat = 10.0

    def build(self):
        return RWR(self)


class RWR(OnlineMethod):
    reads = Reads()

    def __init__(self, config):
        self.config = config

    def targets(self, experience):
        """Once a step, on all its rollouts. Also returns figures to log."""
        group = self.config.samples_per_prompt
        scores = self.config.shaped(experience.scores, experience.rollouts).sum(-1)
        scored = experience.scores.scored.view(-1, group)  # false where no reward applied
        shares = (self.config.sharpness * scores.view(-1, group)).where(scored, -1e9).softmax(-1)
        weights = scored.sum(-1, keepdim=True) * shares
        return {"weight": weights.view(-1, 1)}, {"top_share": shares.amax(-1).mean().item()}

    def loss(self, outputs, targets, mask):
        """For one micro-batch, with a term for each token. The loop sums and divides them."""
        return Terms(-targets["weight"] * outputs.logprobs, mask, logged={})
