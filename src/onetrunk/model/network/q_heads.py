"""ILQL's heads: a value, two vocabulary-wide Q heads, and a lagging target for each of those."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn

from onetrunk.core.ops.logprobs import token_logprobs
from onetrunk.core.ops.precision import Numerics
from onetrunk.core.types import Logits
from onetrunk.model.footprint.weights import Weights
from onetrunk.model.loading.weights import Held
from onetrunk.model.patches.output_layer import OutputLayer


class _Head(nn.Module):
    def __init__(self, width: int, outputs: int, numerics: Numerics) -> None:
        super().__init__()
        self._dtype = numerics.dtype
        # Final states differ in scale a thousandfold between families.
        norm = nn.LayerNorm(width, elementwise_affine=False)
        self.features = nn.Sequential(norm, nn.Linear(width, width), nn.ReLU())
        self.output = OutputLayer(width, outputs)
        # From zero, the untrained heads leave decoding to the policy.
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        features = self.features(hidden.float())
        with torch.autocast(hidden.device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self.output(features)

    def at(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Compute the output for one token per state, without computing the others."""
        features = self.features(hidden.float())
        return torch.linalg.vecdot(features, self.output.weight[tokens]) + self.output.bias[tokens]


class QHeads(nn.Module):
    def __init__(self, width: int, vocabulary: int, numerics: Numerics) -> None:
        super().__init__()
        self.value = _Head(width, 1, numerics)
        self.first, self.second = (_Head(width, vocabulary, numerics) for _ in range(2))
        self.first_target = deepcopy(self.first).requires_grad_(False)
        self.second_target = deepcopy(self.second).requires_grad_(False)

    def of_tokens(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Compute the last four fields of `ActionValues` at these tokens."""
        with torch.no_grad():
            targets = self.first_target.at(hidden, tokens), self.second_target.at(hidden, tokens)
        q, logprobs = [], []
        for head in (self.first, self.second):
            every = head(hidden)
            q.append(every[torch.arange(len(tokens), device=tokens.device), tokens])
            logprobs.append(token_logprobs(every, tokens, None, False)[0])
        values = self.value(hidden)[:, 0]
        return values, torch.minimum(*targets), torch.stack(q, -1), torch.stack(logprobs, -1)

    def advantages(self, hidden: Tensor) -> Logits:
        targets = torch.minimum(self.first_target(hidden), self.second_target(hidden))
        return targets.sub_(self.value(hidden))

    @torch.no_grad()
    def sync_targets(self, rate: float, held: Callable[[nn.Parameter], Held]) -> None:
        for head, target in ((self.first, self.first_target), (self.second, self.second_target)):
            for weight, lagging in zip(head.parameters(), target.parameters(), strict=True):
                own = held(lagging)
                own.copy_(own.detach().lerp_(held(weight).detach(), rate))


def add_q_heads(weights: Weights, width: int, vocabulary: int, trains: bool) -> Weights:
    matrix = 4 * width * vocabulary
    pair = 2 * 4 * (width + 1) * (width + vocabulary)
    return weights._replace(
        frozen=weights.frozen + pair * (2 - trains),
        trainable=weights.trainable + pair * trains,
        largest=max(weights.largest, matrix),
        largest_trainable=max(weights.largest_trainable, matrix * trains),
        outside=weights.outside + 2 * pair,
        outside_trainable=weights.outside_trainable + pair * trains,
    )
