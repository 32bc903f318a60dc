"""A product with the Fisher matrix, which is the Hessian of the KL from the present policy.

That KL has no gradient here, so its Hessian is JᵀHJ, for the Jacobian J of the logits and the
softmax's H = diag(p) - ppᵀ. J is split at the hidden states, so logits exist a chunk at a time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from onetrunk.core.ops.logprobs import apply_temperature
from onetrunk.core.types import Sequences
from onetrunk.model.network.network import Network

Gradient = Sequence[Tensor | None]  # None for an input that the output does not depend on


class FisherPass:
    """Adds to `sums` the product of `vector` with the Fisher matrices of all response tokens.

    Both have a tensor for each of the policy's trainable weights.
    """

    def __init__(
        self,
        sequences: Sequences,
        temperature: float,
        head_tokens: int,
        vector: Sequence[Tensor],
        sums: Sequence[Tensor],
    ) -> None:
        self._sequences = sequences
        self._temperature = temperature
        self._head_tokens = head_tokens
        self._vector = vector
        self._sums = sums

    @torch.enable_grad()
    def run(self, network: Network) -> None:
        policy, weights = network.policy, network.policy_weights
        with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
            states = policy.response_states(self._sequences)
        tangents, pulls = torch.zeros_like(states), []
        if states.requires_grad:  # unless only the head trains
            tangents = _push_forward(states, weights, self._vector)
        for own, tangent in zip(
            states.split(self._head_tokens), tangents.split(self._head_tokens), strict=True
        ):
            inputs = [own.detach().requires_grad_(), *weights]
            logits = apply_temperature(policy.logits(inputs[0]), self._temperature)
            change = _push_forward(logits, inputs, [tangent, *self._vector])
            probabilities = logits.detach().softmax(-1)
            change *= probabilities
            change.addcmul_(probabilities, change.sum(-1, keepdim=True), value=-1)
            pull, *gradient = torch.autograd.grad(logits, inputs, change, allow_unused=True)
            add_gradient(self._sums, gradient)
            pulls.append(pull)
        if states.requires_grad:
            below = torch.autograd.grad(states, weights, torch.cat(pulls), allow_unused=True)
            add_gradient(self._sums, below)


def _push_forward(output: Tensor, inputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> Tensor:
    """Return the Jacobian times the tangents, as the gradient of a gradient that is linear."""
    seed = torch.zeros_like(output, requires_grad=True)
    pulled = torch.autograd.grad(output, inputs, seed, create_graph=True, allow_unused=True)
    used = [pair for pair in zip(pulled, tangents, strict=True) if pair[0] is not None]
    linear, directions = zip(*used, strict=True)
    return torch.autograd.grad(linear, seed, directions, retain_graph=True)[0]


def add_gradient(sums: Sequence[Tensor], gradient: Gradient) -> None:
    for total, part in zip(sums, gradient, strict=True):
        if part is not None:
            total.add_(part)
