"""The sampler that runs the policy itself, so that sampling doubles as its first forward pass."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from onetrunk.core.errors import UsageError
from onetrunk.core.ops.graphs import NotReplayableError
from onetrunk.core.types import AllowedSets, Extent, FrozenStates, Ids
from onetrunk.engine import ranks
from onetrunk.engine.memory.job import Sampling, Texts
from onetrunk.engine.policy import Policy
from onetrunk.engine.splitting import list_in_order
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.sampling.base import Generations, PolicyCache, Request, Result, Script
from onetrunk.sampling.beams import BeamSearch
from onetrunk.sampling.config import GenerationConfig, MaskConfig
from onetrunk.sampling.restrictions import Restrictions
from onetrunk.sampling.rollouts import interleave, make_reader, make_restrictions
from onetrunk.sampling.token_loop import TokenLoop
from onetrunk.sampling.turn_loop import TurnLoop

logger = logging.getLogger(__name__)


class LocalSampler:
    """Samples from the policy. The ranks divide the requests, and each gets all the results."""

    def __init__(
        self,
        policy: Policy,
        generation: GenerationConfig,
        mask: MaskConfig | None = None,
        planned: Sampling | None = None,
    ) -> None:
        """Pass `planned`, the planner's view of this work, to let rows share a prompt's cache."""
        self.reader = make_reader(policy, generation)
        self._policy = policy
        self._generation = generation
        self._is_masked = mask is not None
        self._sharers = policy.job.sharers(planned) if policy.fast_paths.get("shared_cache") else 1
        self._make_restrictions = partial(make_restrictions, policy, self.reader, mask)

    def sync_weights(self) -> None:
        """Do nothing, since this sampler reads the policy's own weights."""

    def start(self, requests: Sequence[Request]) -> Callable[[], Generations]:
        return partial(self.sample, requests)

    def start_scripts(
        self,
        prompts: Sequence[Ids],
        longest: int,
        prepare: Callable[[list[int]], list[Script[Result]]],
    ) -> Callable[[], list[Result]]:
        def serve(share: list[int], restrictions: Restrictions) -> list[Result]:
            loop = TurnLoop(self._policy, self.reader, restrictions, len(share))
            return loop.serve(prepare(share), longest)

        def run() -> list[Result]:
            work = partial(self._decode, serve)
            shares, own = self._policy.decode_share(prompts, longest, self._is_masked, work)
            return list_in_order(list(zip(shares, ranks.all_gather(own or []), strict=True)))

        return run

    def sample(self, requests: Sequence[Request]) -> Generations:
        prompts, new_tokens = [r.prompt for r in requests], self._generation.max_new_tokens

        def draw(share: list[int], restrictions: Restrictions) -> Generations:
            own = [requests[index] for index in share]
            return TokenLoop(self._policy, self.reader, restrictions, own).run(self._sharers)

        work = partial(self._decode, draw)
        shares, own = self._policy.decode_share(prompts, new_tokens, self._is_masked, work)
        parts = zip(shares, ranks.all_gather(own and _strip_local(own)), strict=True)
        whole: Generations = interleave([(share, part) for share, part in parts if share])
        assert whole.cache is not None
        return replace(whole, cache=_attach_local(whole.cache, own.cache if own else None, shares))

    def search(self, prompts: Sequence[Ids]) -> list[Ids]:
        """Find each prompt's best response by beam search."""
        policy, new_tokens = self._policy, self._generation.max_new_tokens

        def search_share(share: list[int]) -> list[Ids]:
            with policy.decoding(self._is_masked):
                search = BeamSearch(policy, self.reader, self._make_restrictions())
                return search.run([prompts[index] for index in share], self._sharers)

        shares, own = policy.decode_share(prompts, new_tokens, self._is_masked, search_share)
        return list_in_order(list(zip(shares, ranks.all_gather(own or []), strict=True)))

    def _decode(
        self, work: Callable[[list[int], Restrictions], Result], share: list[int]
    ) -> Result:
        policy = self._policy
        with policy.decoding(self._is_masked):
            if policy.fast_paths.get("cuda_graphs"):
                try:
                    return work(share, self._make_restrictions(static=True))
                except NotReplayableError as error:
                    logger.warning(f"cuda_graphs: sampling goes on without them: {error}")
                    policy.switch_off("cuda_graphs")
            return work(share, self._make_restrictions())


def _strip_local(own: Generations) -> Generations:
    """Leave out the frozen states and allowed sets, which move only when a pass needs them."""
    assert own.cache is not None
    sets = own.cache.allowed and AllowedSets.stack(
        [None] * len(own.responses), own.cache.allowed.codec
    )
    return replace(own, cache=replace(own.cache, allowed=sets, frozen=None))


def _attach_local(
    cache: PolicyCache, own: PolicyCache | None, shares: Sequence[list[int]]
) -> PolicyCache:
    """Put back what this process holds, and note which process holds the rest."""
    owners = list_in_order([(share, [rank] * len(share)) for rank, share in enumerate(shares)])
    known = {index: place for place, index in enumerate(shares[ranks.world.rank])}
    places = [known.get(index) for index in range(len(owners))]
    if own and own.allowed:
        cache = replace(cache, allowed=own.allowed._replace(places=places))
    states = (own.frozen or []) if own else []
    # A process that ran out of memory may have dropped its states. Then all do without.
    is_kept = not states or any(part is not None for row in states for part in row)
    if all(ranks.all_gather_int(is_kept)):
        frozen = [FrozenStates(None, None) if at is None else states[at] for at in places]
        cache = replace(cache, frozen=frozen)
    return replace(cache, owner_ranks=owners if cache.frozen or cache.allowed else None)


def check_stop_ids(key: str, generation: GenerationConfig, source: GeneratorSource) -> None:
    if max(generation.stop_ids, default=0) >= source.vocabulary:
        raise UsageError(f"{key}.stop_ids: the model's ids end at {source.vocabulary - 1}.")


def describe_sampling(
    num_rows: int,
    prompts: Extent,
    generation: GenerationConfig,
    mask: MaskConfig | None,
    vocabulary: int,
    samples: int = 1,
) -> Sampling:
    """Describe the sampling of `num_rows` responses to the memory planner."""
    extent = prompts.continued(generation.min_new_tokens, generation.max_new_tokens)
    codec = Restrictions(generation, [0], vocabulary, mask).codec
    one_set = codec.pack(torch.ones(1, vocabulary, dtype=torch.bool)).nbytes if codec else 0
    return Sampling(
        Texts(num_rows * generation.beams, extent, generation.beams, samples),
        prompts,
        masked=mask is not None,
        has_top_p=bool(generation.top_p or (mask and mask.top_p)),
        set_bytes=one_set if generation.beams == 1 else 0,
    )
