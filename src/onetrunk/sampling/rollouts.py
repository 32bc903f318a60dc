"""Building rollouts from any sampler's generations, and joining or selecting their rows."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onetrunk.core.ops.advantages import masked
from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import AllowedSets, Outputs, PerToken, Prompt, Rollouts, Sequences
from onetrunk.engine.policy import Policy
from onetrunk.engine.splitting import list_in_order, stack_in_order
from onetrunk.sampling.base import Generations
from onetrunk.sampling.config import GenerationConfig, MaskConfig
from onetrunk.sampling.restrictions import Restrictions
from onetrunk.sampling.stops import ResponseReader


def make_reader(policy: Policy, generation: GenerationConfig) -> ResponseReader:
    continues = policy.source.response_continues_prompt
    return ResponseReader(policy.tokenizer, generation, policy.stop_ids, continues)


def make_restrictions(
    policy: Policy, reader: ResponseReader, mask: MaskConfig | None, **options: Any
) -> Restrictions:
    vocabulary, special_ids = policy.source.vocabulary, policy.tokenizer.all_special_ids
    return Restrictions(reader.config, reader.stop_ids, vocabulary, mask, special_ids, **options)


def pad_logprobs(rows: Sequence[Sequence[float]]) -> PerToken:
    return pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], batch_first=True)


def read_completions(
    prompts: Sequence[Prompt], generations: Generations, reader: ResponseReader
) -> tuple[Sequence[Prompt], list[str]]:
    """Return the prompts as the model read them, and the text of each response or last reply."""
    if episodes := generations.episodes:
        return [own.prompt for own in episodes], [own.last_reply for own in episodes]
    pairs = zip(prompts, generations.responses, strict=True)
    return prompts, [reader.completion(ids, prompt.row["prompt"]) for prompt, ids in pairs]


def build_rollouts(
    prompts: Sequence[Prompt],
    generations: Generations,
    policy: Policy,
    reader: ResponseReader,
    mask: MaskConfig | None = None,
) -> Rollouts:
    """Decode the responses, and compute in one pass whatever the sampler did not supply."""
    prompts, completions = read_completions(prompts, generations, reader)
    ids, responses = [prompt.ids for prompt in prompts], generations.responses
    sequences = Sequences.of(ids, responses, policy.device, generations.loss_mask)
    if not all(sequences.slots):
        raise ValueError("Every response needs a token that the policy has chosen.")
    drawn = masked(generations.logprobs.to(policy.device), sequences.mask)
    if (cache := generations.cache) is None:
        restrictions = make_restrictions(policy, reader, mask, spare=1)
        temperature, is_masked = reader.config.temperature or 1.0, mask is not None
        own, sequences = policy.rescore(
            sequences, temperature, restrictions, restrictions.codec, is_masked
        )
        drawn = own.logprobs.where(drawn.isnan(), drawn)  # an episode that broke before any draw
    else:
        own = Outputs(drawn, cache.entropy, cache.values, cache.unrestricted_logprobs)
        sequences = replace(
            sequences, allowed=cache.allowed, frozen=cache.frozen, owner_ranks=cache.owner_ranks
        )
    assert own.entropy is not None and own.unrestricted_logprobs is not None
    return Rollouts(
        rows=[prompt.row for prompt in prompts],
        completions=completions,
        sequences=sequences,
        finished=on_device(generations.finished, policy.device).bool(),
        logprobs=own.logprobs,
        unrestricted_logprobs=own.unrestricted_logprobs,
        entropy=own.entropy,
        values=own.values,
        sampler_logprobs=None if cache else drawn,
        episodes=generations.episodes,
    )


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
