"""Advantages, KL estimates and masked statistics. What stands in a masked slot has no effect."""

import torch
from torch import Tensor

from onetrunk.core.types import Mask, PerSequence, PerToken, Rollouts

# exp(20) is far beyond any clip range, and its square still fits in fp32.
_MAX_LOG_RATIO = 20.0


def masked(values: PerToken, mask: Mask) -> PerToken:
    return torch.where(mask, values, 0)


def masked_mean(values: PerToken, mask: Mask) -> Tensor:
    return masked(values, mask).sum() / mask.sum().clamp(min=1)


def whiten(values: PerToken, mask: Mask) -> PerToken:
    centred = masked(values - masked_mean(values, mask), mask)
    return centred * (masked_mean(centred.square(), mask) + 1e-8).rsqrt()


def last_token(mask: Mask) -> Mask:
    return mask & (mask.cumsum(-1) == mask.sum(-1, keepdim=True))


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def scale_gradient(values: Tensor, weights: Tensor) -> Tensor:
    """Return the same values, with each one's gradient multiplied by its weight."""
    return values.detach() + weights * (values - values.detach())


def k3(log_ratio: Tensor) -> Tensor:
    """Estimate KL(p || q) from log p - log q at samples of p. The estimate is never negative."""
    return (-log_ratio).clamp(max=_MAX_LOG_RATIO).expm1() + log_ratio.clamp(min=-_MAX_LOG_RATIO)


def sequence_kl(rollouts: Rollouts, reference_logprobs: PerToken) -> PerSequence:
    """Estimate each response's KL from the unrestricted policy to the reference, in nats."""
    log_ratio = rollouts.unrestricted_logprobs - reference_logprobs
    kl = log_ratio if rollouts.sequences.allowed is None else k3(log_ratio)
    return masked(kl, rollouts.mask).sum(-1)


def generalised_advantages(
    rewards: PerToken, values: PerToken, mask: Mask, gamma: float, lam: float
) -> PerToken:
    """Compute GAE over the unmasked slots, as if they were adjacent.

    The value after the last one is 0, also at the length limit.
    """
    order = mask.argsort(dim=-1, descending=True, stable=True)  # closes the mask's gaps
    values = masked(values, mask).gather(1, order)
    advantages = masked(rewards, mask).gather(1, order) - values
    advantages[:, :-1] += gamma * values[:, 1:]
    for slot in reversed(range(mask.shape[1] - 1)):
        advantages[:, slot] += gamma * lam * advantages[:, slot + 1]
    return torch.empty_like(advantages).scatter_(1, order, advantages)


def onto_mask(scores: PerToken, mask: Mask) -> PerToken:
    """Move each score to the latest unmasked slot up to its own, or else to the first one."""
    slots = torch.arange(mask.shape[1], device=mask.device)
    latest = torch.where(mask, slots, mask.int().argmax(-1, keepdim=True)).cummax(-1).values
    return torch.zeros_like(scores).scatter_add_(1, latest, scores)


def count_in_groups(scored: PerSequence, size: int) -> Tensor:
    """Count each group's scored samples, a row per group."""
    return scored.view(-1, size).sum(-1, keepdim=True)


def comparable(scored: PerSequence, size: int) -> PerSequence:
    """Mark the scored samples whose group has another one."""
    return (scored.view(-1, size) & (count_in_groups(scored, size) > 1)).flatten()


def above_group(totals: PerSequence, scored: PerSequence, size: int) -> Tensor:
    """Subtract the mean of the group's scored totals from each of them, a row per group.

    Ties give exactly 0, and so do a sample that is unscored and one that has no scored sibling.
    """
    groups, counted = totals.view(-1, size), scored.view(-1, size)
    offsets = masked(groups - groups.gather(1, counted.int().argmax(-1, keepdim=True)), counted)
    return masked(offsets - offsets.sum(-1, keepdim=True) / count_in_groups(scored, size), counted)


def fill_unscored(totals: PerSequence, scored: PerSequence, size: int) -> PerSequence:
    """Give each unscored sample the mean of its group's scored ones, or else that of all."""
    counts, sums = count_in_groups(scored, size), masked(totals, scored).view(-1, size)
    means = torch.where(
        counts > 0, sums.sum(-1, keepdim=True) / counts, masked_mean(totals, scored)
    )
    return totals.where(scored, means.expand(-1, size).flatten())
