"""A policy's responses to held-out prompts, by sampling, greedily or by beam search."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from onetrunk.core.ops.advantages import masked, sequence_kl
from onetrunk.core.ops.randomness import Stream, sequence_keys
from onetrunk.core.types import Extent, Ids, Prompt
from onetrunk.engine.memory.job import Sampling
from onetrunk.engine.policy import Policy
from onetrunk.sampling.base import Request
from onetrunk.sampling.config import GenerationConfig, MaskConfig
from onetrunk.sampling.local import LocalSampler, describe_sampling
from onetrunk.sampling.rollouts import build_rollouts
from onetrunk.scoring.metrics.measurement import Measurement
from onetrunk.scoring.rewards.samples import Samples

_CHUNK = 128  # prompts whose allowed sets and frozen states are held at once


class Responses(NamedTuple):
    samples: Samples
    finished: list[bool]
    measurements: dict[str, Measurement]


def sampling_for(
    prompts: Sequence[Prompt],
    generation: GenerationConfig,
    mask: MaskConfig | None,
    vocabulary: int,
) -> Sampling:
    lengths = [len(prompt.ids) for prompt in prompts]
    extent = Extent(max(lengths), 0, max(lengths), min(lengths))
    return describe_sampling(min(len(prompts), _CHUNK), extent, generation, mask, vocabulary)


def respond(
    policy: Policy,
    prompts: Sequence[Prompt],
    generation: GenerationConfig,
    seed: int,
    mask: MaskConfig | None = None,
) -> Responses:
    """Generate a response to each prompt.

    The random draws are the same every time, so that two evaluations differ by the model alone.
    """
    measurements: dict[str, Measurement] = {}
    planned = policy.job.held_out_responses if generation.beams > 1 else None
    sampler = LocalSampler(policy, generation, mask, planned)
    if generation.beams > 1:
        responses = sampler.search([prompt.ids for prompt in prompts])
    else:
        responses, measurements = _sample(policy, sampler, prompts, seed)
    reader, rows = sampler.reader, [prompt.row for prompt in prompts]
    texts = [
        reader.completion(ids, row["prompt"]) for ids, row in zip(responses, rows, strict=True)
    ]
    finished = [reader.has_ended(ids) for ids in responses]
    measurements["response_tokens"] = Measurement.mean([len(ids) for ids in responses])
    measurements["truncated"] = Measurement.mean([not ended for ended in finished])
    samples = Samples(rows, texts, responses, generation.max_new_tokens, policy.tokenizer)
    return Responses(samples, finished, measurements)


def _sample(
    policy: Policy, sampler: LocalSampler, prompts: Sequence[Prompt], seed: int
) -> tuple[list[Ids], dict[str, Measurement]]:
    temperature = sampler.reader.config.temperature
    keys = sequence_keys(len(prompts), seed, Stream.EVALUATION, 0)
    responses: list[Ids] = [[] for _ in prompts]
    sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(prompts))
    by_length = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].ids))
    for start in range(0, len(prompts), _CHUNK):
        chunk = by_length[start : start + _CHUNK]
        generations = sampler.sample([Request(prompts[i].ids, keys[i]) for i in chunk])
        rollouts = build_rollouts([prompts[i] for i in chunk], generations, policy, sampler.reader)
        per_row = {}
        if temperature > 0:  # both are means over the policy's own draws
            per_row["entropy"] = masked(rollouts.entropy, rollouts.mask).sum(-1).tolist()
            if policy.network.reference is not None:
                reference = policy.reference_logprobs(rollouts.sequences, temperature)
                per_row["kl"] = sequence_kl(rollouts, reference).tolist()
        for at, index in enumerate(chunk):
            responses[index] = rollouts.completion_ids[at]
            for name, values in per_row.items():
                sums[name][index] = values[at]
    found = {"kl": Measurement.mean(sums["kl"])} if "kl" in sums else {}
    if "entropy" in sums:
        found["entropy"] = Measurement.ratio(sums["entropy"], [len(ids) for ids in responses])
    return responses, found
