"""A policy's responses to held-out prompts, by sampling, greedily or by beam search."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from onetrunk.core.ops.advantages import masked, sequence_kl
from onetrunk.core.ops.randomness import Stream, sequence_keys
from onetrunk.core.types import Episode, Extent, Prompt, Sequences
from onetrunk.engine.memory.job import Sampling
from onetrunk.engine.policy import Policy
from onetrunk.sampling.base import Generations, Sampler
from onetrunk.sampling.choice import make_sampler, start_generating
from onetrunk.sampling.config import GenerationConfig, MaskConfig
from onetrunk.sampling.episodes.runner import EpisodeRunner, measure_episodes
from onetrunk.sampling.local import LocalSampler, describe_sampling
from onetrunk.sampling.rollouts import build_rollouts, interleave, read_completions
from onetrunk.sampling.vllm.server import Server
from onetrunk.scoring.evaluation.repeats import repeat
from onetrunk.scoring.metrics.measurement import Measurement
from onetrunk.scoring.rewards.samples import Samples

_CHUNK = 128  # responses whose allowed sets and frozen states are held at once


class Responses(NamedTuple):
    samples: Samples
    finished: list[bool]
    measurements: dict[str, Measurement]
    sequences: Sequences
    episodes: list[Episode] | None = None


def sampling_for(
    prompts: Sequence[Prompt],
    generation: GenerationConfig,
    mask: MaskConfig | None,
    vocabulary: int,
    episodes: EpisodeRunner | None = None,
    samples: int = 1,
) -> Sampling:
    lengths = [len(prompt.ids) for prompt in prompts]
    extent = Extent(max(lengths), 0, max(lengths), min(lengths))
    at_once = min(len(prompts) * samples, _chunk_size(samples))
    sampling = describe_sampling(at_once, extent, generation, mask, vocabulary, samples)
    return episodes.describe(sampling) if episodes else sampling


def _chunk_size(samples: int) -> int:
    """Keep a row's samples together, to share its prompt and its environment's seed."""
    return max(_CHUNK // samples, 1) * samples


def respond(
    policy: Policy,
    prompts: Sequence[Prompt],
    generation: GenerationConfig,
    seed: int,
    mask: MaskConfig | None = None,
    server: Server | None = None,
    episodes: EpisodeRunner | None = None,
    group: int = 1,
) -> Responses:
    """Generate `group` responses to each prompt, one after the other, or play so many episodes.

    The random draws are the same every time, so that two evaluations differ by the model alone.
    """
    sums: dict[str, list[float]] = {}
    prompts, planned = repeat(prompts, group), policy.job.held_out_responses
    if generation.beams > 1:
        search = LocalSampler(policy, generation, mask, planned)
        responses, reader = search.search([prompt.ids for prompt in prompts]), search.reader
        found = Generations(responses, list(map(reader.has_ended, responses)), torch.empty(0))
    else:
        sampler = make_sampler(policy, generation, server, mask, planned)
        (found, sums), reader = (
            _sample(policy, sampler, prompts, seed, mask, episodes, group),
            sampler.reader,
        )
    prompts, texts = read_completions(prompts, found, reader)
    rows, limit = [prompt.row for prompt in prompts], generation.max_new_tokens
    samples = Samples(rows, texts, found.responses, limit, policy.tokenizer)
    if episodes and found.episodes:
        samples = samples._replace(max_new_tokens=episodes.most_sampled)
        samples = samples.with_episodes(found.episodes, found.loss_mask)
    lengths = samples.sampled_tokens or list(map(len, found.responses))
    measurements = {"kl": Measurement.mean(sums["kl"])} if "kl" in sums else {}
    if "entropy" in sums:
        measurements["entropy"] = Measurement.ratio(sums["entropy"], lengths)
    measurements["response_tokens"] = Measurement.mean(lengths)
    measurements["truncated"] = Measurement.mean([not ended for ended in found.finished])
    counts = measure_episodes(found.episodes) if found.episodes else {}
    measurements |= {name: Measurement.mean(own) for name, own in counts.items()}
    ids = [prompt.ids for prompt in prompts]
    sequences = Sequences.of(ids, found.responses, policy.device, found.loss_mask)
    return Responses(samples, found.finished, measurements, sequences, found.episodes)


def _sample(
    policy: Policy,
    sampler: Sampler,
    prompts: Sequence[Prompt],
    seed: int,
    mask: MaskConfig | None,
    episodes: EpisodeRunner | None,
    group: int,
) -> tuple[Generations, dict[str, list[float]]]:
    """Return the responses, and each one's summed entropy and KL where those are known."""
    temperature = sampler.reader.config.temperature
    keys = sequence_keys(len(prompts), seed, Stream.EVALUATION, 0)
    sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(prompts))
    by_length = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].ids))
    parts, size = [], _chunk_size(group)
    sampler.sync_weights()
    for start in range(0, len(prompts), size):
        chunk = by_length[start : start + size]
        own, own_keys = [prompts[index] for index in chunk], [keys[index] for index in chunk]
        generations = start_generating(sampler, episodes, own, own_keys, group)()
        parts.append((chunk, replace(generations, cache=None)))
        if temperature == 0:  # both are means over the policy's own draws
            continue
        rollouts = build_rollouts(own, generations, policy, sampler.reader, mask)
        per_row = {"entropy": masked(rollouts.entropy, rollouts.mask).sum(-1).tolist()}
        if policy.network.reference is not None:
            reference = policy.reference_logprobs(rollouts.sequences, temperature)
            per_row["kl"] = sequence_kl(rollouts, reference).tolist()
        for name, values in per_row.items():
            for index, value in zip(chunk, values, strict=True):
                sums[name][index] = value
    return interleave(parts), dict(sums)
