"""From logits to log-probabilities, entropy and KL, in fp32."""

from typing import Any

import torch
from torch import Tensor

from onetrunk.core.types import Logits, TokenSets

# Stands for log 0. Being finite, it gives 0 * log 0 = 0 in the entropy without a special case.
EXCLUDED = -1e30


def apply_temperature(logits: Logits, temperature: float) -> Logits:
    return logits.float() if temperature == 1 else logits.float() / temperature


def entropy_of(probabilities: Logits, logprobs: Logits) -> Tensor:
    return -logprobs.clamp(min=EXCLUDED).mul_(probabilities).sum(-1)


def token_logprobs(
    logits: Logits, tokens: Tensor, allowed: TokenSets | None, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute each token's log-prob, and optionally the entropy, over the allowed set."""
    return _TokenLogprobs.apply(logits, tokens, allowed, with_entropy)


class _TokenLogprobs(torch.autograd.Function):
    """Keeps one vocabulary-wide tensor for the backward pass, where autograd would keep several."""

    @staticmethod
    def forward(
        ctx: Any, logits: Logits, tokens: Tensor, allowed: TokenSets | None, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        if allowed is None:
            logprobs = logits.log_softmax(-1)
        else:
            logprobs = torch.where(allowed, logits, EXCLUDED)
            torch.log_softmax(logprobs, -1, out=logprobs)
        entropy = entropy_of(logprobs.exp(), logprobs) if with_entropy else None
        ctx.save_for_backward(logprobs, tokens, entropy)
        return logprobs.gather(1, tokens[:, None])[:, 0], entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, chosen_grad: Tensor, entropy_grad: Tensor | None
    ) -> tuple[Tensor, None, None, None]:
        logprobs, tokens, entropy = ctx.saved_tensors
        # d log p(a) / dz = onehot(a) - p, and dH / dz = -p (log p + H).
        factor = -chosen_grad[:, None]
        if entropy_grad is not None:
            surprise = logprobs.clamp(min=EXCLUDED).add_(entropy[:, None])
            factor = surprise.mul_(-entropy_grad[:, None]).add_(factor)
        grad = logprobs.exp().mul_(factor)
        return grad.scatter_add_(1, tokens[:, None], chosen_grad[:, None]), None, None, None


def token_kl(logits: Logits, teacher_logits: Logits) -> Tensor:
    """Compute KL(policy || teacher) at each position. The teacher's table may have spare rows."""
    return _TokenKL.apply(logits, teacher_logits)


class _TokenKL(torch.autograd.Function):
    """Keeps only the gradient, which is p (log p - log q - KL)."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, teacher_logits: Logits) -> Tensor:
        log_ratio = logits.log_softmax(-1).clamp_(min=EXCLUDED)
        probabilities = log_ratio.exp()
        log_ratio -= teacher_logits.log_softmax(-1)[:, : logits.shape[1]].clamp_(min=EXCLUDED)
        terms = log_ratio.mul_(probabilities)
        kl = terms.sum(-1)
        ctx.save_for_backward(terms.addcmul_(probabilities, kl[:, None], value=-1))
        return kl

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * grad[:, None], None
