"""Building rollouts from any sampler's generations, and joining or selecting their rows."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from onetrunk.core.ops.advantages import masked
from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import AllowedSets, Prompt, Rollouts, Sequences
from onetrunk.engine.policy import Policy
from onetrunk.engine.splitting import list_in_order, stack_in_order
from onetrunk.sampling.base import Generations, PolicyCache
from onetrunk.sampling.stops import ResponseReader


def build_rollouts(
    prompts: Sequence[Prompt], generations: Generations, policy: Policy, reader: ResponseReader
) -> Rollouts:
    """Decode the responses, and compute in one pass whatever the sampler did not supply."""
    ids, responses = [prompt.ids for prompt in prompts], generations.responses
    sequences = Sequences.of(ids, responses, policy.device, generations.loss_mask)
    if not all(sequences.slots):
        raise ValueError("Every response needs a token that the policy has chosen.")
    config, cache, logprobs = reader.config, generations.cache, generations.logprobs
    if cache is None:
        cache = _compute_cache(policy, sequences, config.temperature or 1.0)
        if config.top_k or config.top_p or config.min_new_tokens:
            # Without the allowed sets nothing can renormalise, and the ratio has to start at 1.
            logprobs = cache.unrestricted_logprobs
    return Rollouts(
        rows=[prompt.row for prompt in prompts],
        completions=[
            reader.completion(response, prompt.row["prompt"])
            for prompt, response in zip(prompts, responses, strict=True)
        ],
        sequences=replace(
            sequences, allowed=cache.allowed, frozen=cache.frozen, owner_ranks=cache.owner_ranks
        ),
        finished=on_device(generations.finished, policy.device).bool(),
        logprobs=masked(logprobs.to(policy.device), sequences.mask),
        unrestricted_logprobs=cache.unrestricted_logprobs,
        entropy=cache.entropy,
        values=cache.values,
    )


def _compute_cache(policy: Policy, sequences: Sequences, temperature: float) -> PolicyCache:
    has_values = policy.network.has_shared_critic
    outputs = policy.score(sequences, temperature, entropy=True, values=has_values)
    assert outputs.entropy is not None
    return PolicyCache(outputs.logprobs, outputs.entropy, outputs.values, None, None)


def interleave(parts: Sequence[tuple[list[int], Any]]) -> Any:
    """Merge records of one type, each given with the indices that its rows take in the result."""
    first: Any = parts[0][1]

    def join(part: Callable[[Any], Any]) -> Any:
        return interleave([(indices, part(record)) for indices, record in parts])

    if any(record is None for _, record in parts):
        return None
    if isinstance(first, Tensor):
        return stack_in_order(parts)
    if isinstance(first, AllowedSets):
        sets = list_in_order([(indices, record.unbind()) for indices, record in parts])
        return AllowedSets.stack(sets, first.codec)
    if isinstance(first, dict):
        return {name: join(itemgetter(name)) for name in first}
    if is_dataclass(type(first)):
        return replace(first, **{key.name: join(attrgetter(key.name)) for key in fields(first)})
    return list_in_order(parts)


def select_rows(record: Any, indices: list[int], width: int) -> Any:
    """Select these rows of rollouts or scores, cut to `width` response tokens."""
    if isinstance(record, Tensor):
        return record[indices, :width] if record.ndim > 1 else record[indices]
    if isinstance(record, AllowedSets):
        return record.select(indices)
    if isinstance(record, dict):
        return {name: select_rows(part, indices, width) for name, part in record.items()}
    if is_dataclass(type(record)):
        own = {key.name: getattr(record, key.name) for key in fields(record)}
        return replace(record, **select_rows(own, indices, width))
    return record and [record[index] for index in indices]
