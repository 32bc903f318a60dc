"""The sampler interface: its requests and its results. A new sampler implements `Sampler`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from onetrunk.core.types import AllowedSets, FrozenStates, Ids, PerToken


class Request(NamedTuple):
    prompt: Ids
    key: int  # decides the draws: token t's is `key + t`, so adding to it continues a response


@dataclass(frozen=True)
class PolicyCache:
    """By-products of sampling with the policy itself, which later passes need not recompute."""

    unrestricted_logprobs: PerToken
    entropy: PerToken
    values: PerToken | None  # a shared critic's
    allowed: AllowedSets | None
    frozen: list[FrozenStates] | None
    owner_ranks: list[int] | None = None


@dataclass(frozen=True)
class Generations:
    """A response to each request, in their order."""

    responses: list[Ids]
    finished: list[bool]  # ended by a stop, not by the length limit
    logprobs: PerToken  # under which the tokens were drawn
    loss_mask: list[list[bool]] | None = None  # False for a token that the policy did not choose
    cache: PolicyCache | None = None


class Sampler(Protocol):
    """Generates responses with fixed generation settings. Every process makes the same calls."""

    def sync_weights(self) -> None:
        """Load the policy's current weights."""

    def sample(self, requests: Sequence[Request]) -> Generations: ...
