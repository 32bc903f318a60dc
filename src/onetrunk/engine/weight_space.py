"""The policy's trainable weights as one vector, for an update rule that needs no optimizer."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Sequences, Teaching
from onetrunk.engine import ranks
from onetrunk.engine.policy import Policy, fetch_share
from onetrunk.engine.splitting import assign_by_prompt, make_pieces
from onetrunk.model.network.fisher import FisherPass, add_gradient
from onetrunk.model.network.twin import copy_head

# Adds one micro-batch's part to a tensor for each weight. It gets the rows' indices and sequences.
Adding = Callable[[list[int], Sequences, Sequence[Tensor]], None]


class WeightSpace:
    """The processes divide the sequences, and each gets the whole sum."""

    def __init__(self, policy: Policy, sequences: Sequences, temperature: float) -> None:
        self._policy = policy
        self._weights = policy.network.policy_weights
        self._temperature = temperature
        self._pieces = make_pieces(
            sequences.examples, False, policy.fast_paths.get("packing", False)
        )
        self._shares = assign_by_prompt(self._pieces, ranks.world.count, sequences.owner_ranks)
        self._sequences = fetch_share(sequences, self._shares)
        self._tokens = sum(map(len, sequences.slots))

    @torch.no_grad()
    def position(self) -> Tensor:
        return torch.cat([weight.flatten() for weight in self._weights])

    @torch.no_grad()
    def move_to(self, position: Tensor) -> None:
        for weight, values in zip(self._weights, self._split(position), strict=True):
            weight.copy_(values)

    def gradient(self, summed_loss: Callable[[list[int], Sequences], Tensor]) -> Tensor:
        """Return the gradient of the mean loss a token, given each micro-batch's sum."""

        @torch.enable_grad()
        def add(rows: list[int], part: Sequences, sums: Sequence[Tensor]) -> None:
            loss = summed_loss(rows, part)
            add_gradient(sums, torch.autograd.grad(loss, self._weights, allow_unused=True))

        return self._mean(add)

    def fisher_product(self, vector: Tensor) -> Tensor:
        policy, parts = self._policy, self._split(vector)

        def add(_rows: list[int], part: Sequences, sums: Sequence[Tensor]) -> None:
            size = policy.plan.head_tokens
            with _naming_missing_derivatives():
                policy.engine.forward(FisherPass(part, self._temperature, size, parts, sums))

        return self._mean(add)

    def remember(self, sequences: Sequences, position: Tensor) -> Teaching:
        """Keep the policy's distributions, to compare with later. It has to be at `position`."""
        values = dict(zip(self._weights, self._split(position), strict=True))
        head = copy_head(self._policy.network.policy, values)
        return Teaching(self._policy.states(sequences), head.logits)

    def _mean(self, add: Adding) -> Tensor:
        total = self._weights[0].new_zeros(sum(map(Tensor.numel, self._weights)))
        sums = self._split(total)

        @contextmanager
        def from_zero() -> Iterator[None]:  # a share begins again if memory runs out
            total.zero_()
            yield

        def work(rows: list[int]) -> None:
            add(rows, self._sequences.select(rows), sums)

        self._policy.read(self._pieces, work, [], self._shares, within=from_zero)
        return ranks.all_sum(total).div_(self._tokens)

    def _split(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split(list(map(Tensor.numel, self._weights)))
        return list(map(Tensor.view_as, parts, self._weights))


@contextmanager
def _naming_missing_derivatives() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search(r"derivative for .* is not implemented|once_differentiable", str(error)):
            raise
        raise UsageError(
            f"method.name: trpo needs second derivatives, which this model lacks: {error}. Use ppo."
        ) from error
