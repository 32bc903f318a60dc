"""What a sampler is asked, and what it answers. A new sampler implements `Sampler`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from onetrunk.core.types import AllowedSets, FrozenStates, Ids, PerToken


class Request(NamedTuple):
    prompt: Ids
    key: int  # decides the draws: token t's is `key + t`, so adding to it continues a response


@dataclass(frozen=True)
class PolicyCache:
    """What a sampler that runs the policy itself learns on the way, and no later pass repeats."""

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
    """It is built for one set of generation settings. Every process makes the same calls."""

    def sync_weights(self) -> None:
        """Take up the policy's present weights."""

    def sample(self, requests: Sequence[Request]) -> Generations: ...
