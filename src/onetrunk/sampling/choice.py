"""Choosing the sampler, and between single responses and episodes."""

from collections.abc import Callable, Sequence

from onetrunk.core.types import Prompt
from onetrunk.engine.memory.job import Sampling
from onetrunk.engine.policy import Policy
from onetrunk.sampling.base import Generations, Request, Sampler
from onetrunk.sampling.config import GenerationConfig, MaskConfig
from onetrunk.sampling.episodes.runner import EpisodeRunner
from onetrunk.sampling.local import LocalSampler
from onetrunk.sampling.vllm.sampler import VllmSampler
from onetrunk.sampling.vllm.server import Server

_SEEDS = 2**31  # every library takes these


def make_sampler(
    policy: Policy,
    generation: GenerationConfig,
    server: Server | None,
    mask: MaskConfig | None = None,
    planned: Sampling | None = None,
) -> Sampler:
    if server is None:
        return LocalSampler(policy, generation, mask, planned)
    return VllmSampler(server, policy, generation)


def start_generating(
    sampler: Sampler,
    episodes: EpisodeRunner | None,
    prompts: Sequence[Prompt],
    keys: Sequence[int],
    group: int = 1,
) -> Callable[[], Generations]:
    """Start a response or an episode for each prompt. A group's environments get the same seed."""
    requests = [Request(prompt.ids, key) for prompt, key in zip(prompts, keys, strict=True)]
    if episodes is None:
        return sampler.start(requests)
    seeds = [(keys[at - at % group] >> 32) % _SEEDS for at in range(len(keys))]
    return episodes.start(sampler, [prompt.row for prompt in prompts], requests, seeds)
