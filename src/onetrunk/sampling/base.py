"""The sampler interface: its requests and its results. A new sampler implements `Sampler`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from onetrunk.core.types import AllowedSets, Episode, FrozenStates, Ids, PerToken
from onetrunk.sampling.stops import ResponseReader

Result = TypeVar("Result")


class Request(NamedTuple):
    prompt: Ids
    key: int  # decides the draws: token t's is `key + t`, so adding to it continues a response


class Response(NamedTuple):
    ids: Ids
    logprobs: list[float]
    finished: bool


# Draws a response of at most so many tokens. Each of a script's prompts continues its last one.
Draw = Callable[[Request, int], Awaitable[Response]]
Script = Callable[[Draw], Awaitable[Result]]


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
    episodes: list[Episode] | None = None


class Sampler(Protocol):
    """Generates responses with fixed generation settings. Every process makes the same calls.

    Work is started, and comes back as a function that waits for it. It may not begin until then.
    """

    reader: ResponseReader

    def sync_weights(self) -> None:
        """Load the policy's current weights, once all work that was started is done."""

    def start(self, requests: Sequence[Request]) -> Callable[[], Generations]: ...

    def start_scripts(
        self,
        prompts: Sequence[Ids],
        longest: int,
        prepare: Callable[[list[int]], list[Script[Result]]],
    ) -> Callable[[], list[Result]]:
        """Run a script for each prompt, all at once. No sequence is longer than `longest`.

        A process calls `prepare` with the indices that fall to it, and again if it starts over.
        """
