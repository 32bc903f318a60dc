"""Rejection fine-tuning: cross-entropy on each prompt's best samples, fewer in each epoch."""

from functools import cached_property
from typing import Literal, Self

import torch
from pydantic import PositiveInt, model_validator

from onetrunk.core.ops.advantages import comparable
from onetrunk.core.types import Mask, Metrics, Outputs, Terms
from onetrunk.methods.base import Fraction, Targets
from onetrunk.methods.online import Experience, OnlineConfig, OnlineMethod, Reads

_LAST_QUANTILE = 0.95


class RFTConfig(OnlineConfig):
    default_lr = {"full": 3e-5, "top_layers": 1e-4, "lora": 3e-4}

    name: Literal["rft"]
    samples_per_prompt: PositiveInt = 8
    first_quantile: Fraction = 0.7
    """A step's first epoch learns from samples at or above this quantile of their prompt's
    scores."""
    last_quantile: Fraction = _LAST_QUANTILE
    """The same for its last epoch, if there are several."""

    @property
    def compares_samples(self) -> bool:
        return True

    def build(self) -> "RFT":
        return RFT(self)

    @model_validator(mode="after")
    def _quantile_rises(self) -> Self:
        if self.update_epochs > 1 and self.first_quantile > self.last_quantile:
            raise ValueError(f"first_quantile is above last_quantile ({self.last_quantile})")
        if self.update_epochs == 1 and self.last_quantile != _LAST_QUANTILE:
            raise ValueError("a single update epoch uses first_quantile, and not last_quantile")
        return self


class RFT(OnlineMethod):
    imitates = True
    reads = Reads(unrestricted=True)

    def __init__(self, config: RFTConfig) -> None:
        self.config = config

    @cached_property
    def is_tokenwise(self) -> bool:
        return self.config.is_bundled

    def targets(self, experience: Experience) -> tuple[Targets, Metrics]:
        config, rollouts = self.config, experience.rollouts
        scores = config.shaped(experience.scores, rollouts)
        counts = comparable(experience.scores.scored, config.samples_per_prompt)
        groups = scores.sum(-1).where(counts, torch.nan).view(-1, config.samples_per_prompt)
        quantiles = torch.linspace(
            config.first_quantile, config.last_quantile, config.update_epochs, device=scores.device
        )
        bars = groups.nanquantile(quantiles, dim=1).T  # for each prompt and epoch
        lowest_bar, worst = bars.nan_to_num(torch.inf).amin(0), groups.nan_to_num(torch.inf).min()
        # With few distinct scores, the lowest bar is a failure, unless it is the best score too.
        failing = torch.where((lowest_bar[:, None] < groups.flatten()).any(-1), lowest_bar, worst)
        is_good = (groups[..., None] >= bars[:, None]) & (groups[..., None] > failing)

        firsts: dict[tuple[int, ...], int] = {}
        samples = zip(rollouts.completion_ids, counts.tolist(), strict=True)
        is_new = [
            is_counted and firsts.setdefault((at // config.samples_per_prompt, *ids), at) == at
            for at, (ids, is_counted) in enumerate(samples)
        ]
        kept = is_good.flatten(0, 1) & torch.tensor(is_new, device=scores.device)[:, None]
        return {"kept": kept}, {"kept": kept[experience.scores.scored].float().mean().item()}

    def chosen(self, targets: Targets, epoch: int) -> list[bool]:
        return targets["kept"][:, epoch].tolist()

    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms:
        assert outputs.unrestricted_logprobs is not None
        return Terms(-outputs.unrestricted_logprobs, mask, {})
