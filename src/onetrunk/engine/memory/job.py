"""What the planner is told of a job, and what it decides."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import ceil
from typing import Any, NamedTuple

import torch

from onetrunk.core.ops.batching import cached_tokens
from onetrunk.core.types import Extent
from onetrunk.engine.config import EngineKind, Idle, SpeedConfig
from onetrunk.model.footprint.base import Footprint
from onetrunk.model.footprint.generator import GeneratorFootprint
from onetrunk.model.patches.sampling_copy import can_pack

SHARDING: tuple[EngineKind, ...] = ("fsdp", "zero3")  # these shard the weights too

# A prompt's least length, as a share of the response's, that is worth giving up fused attention.
_WORTH_SHARING = 1 / 2


@dataclass(frozen=True)
class Setup:
    """What the config, and a launcher's file, leave to the planner."""

    engines: tuple[EngineKind, ...] = ("none",)
    offloads: Mapping[Idle, bool] = field(default_factory=dict)  # those that are decided
    deepspeed: Mapping[str, Any] = field(default_factory=dict)  # settings that it gets as they are

    def allows(self, engine: EngineKind, offload: Sequence[Idle]) -> bool:
        is_as_decided = all((part in offload) == moved for part, moved in self.offloads.items())
        return engine in self.engines and is_as_decided

    def offload_choices(self, engine: EngineKind, idle: Sequence[Idle]) -> list[tuple[Idle, ...]]:
        """List the sets of parts that this engine can offload, from the smallest to the largest."""
        forced = tuple(part for part, is_moved in self.offloads.items() if is_moved)
        free = [part for part in idle if part not in self.offloads]
        choices = (forced + some for some in _subsets(free))
        return [choice for choice in choices if not offload_obstacle(engine, choice)]


def offload_obstacle(engine: EngineKind, offload: Sequence[Idle]) -> str | None:
    if engine not in SHARDING:
        return "only FSDP and ZeRO-3 can offload weights" if "weights" in offload else None
    if snapshots := [part for part in ("reference", "mask_policy") if part in offload]:
        return f"the {snapshots[0]} is sharded with the other weights, and is offloaded as those"
    if "weights" in offload and "optimizer" not in offload:
        return "weights can be offloaded only together with the optimizer"
    if engine == "fsdp" and "optimizer" in offload and "weights" not in offload:
        return "FSDP offloads the optimizer only together with the weights"
    return None


def _subsets(parts: Sequence[Idle]) -> Iterator[tuple[Idle, ...]]:
    for size in range(len(parts) + 1):
        yield from combinations(parts, size)


@dataclass(frozen=True)
class Plan:
    """How work is split. Besides the engine, the keys are those of the `memory` section."""

    sampling_tokens: int
    micro_batch_tokens: int
    head_tokens: int
    cache_frozen: bool
    checkpointing: bool
    offload: tuple[Idle, ...]
    keep_gathered: bool = False
    engine: EngineKind = "none"
    share_prompts: bool = False
    sampling_copy: bool = False

    @property
    def is_sharded(self) -> bool:
        return self.engine in SHARDING


class Texts(NamedTuple):
    rows: int
    extent: Extent
    group: int = 1  # rows that cannot be parted: a pair, or a prompt's beams
    samples: int = 1  # rows that could share a prompt


class Sampling(NamedTuple):
    texts: Texts
    prompts: Extent
    masked: bool = False
    has_top_p: bool = False
    set_bytes: int = 0  # of one allowed set
    turn_tokens: int = 0  # the most, if a response has several turns


class ScorerFootprint(NamedTuple):
    """A model that reads completions, for a reward, a metric or distillation."""

    footprint: Footprint
    context: int  # tokens
    device: torch.device
    can_move: bool = True  # to the host, or into shards
    prompt_tokens: int | None = None  # the most, if it reads prompts in a way of its own
    teaches: bool = False  # it reads the policy's own tokens, and leaves its head on the device


@dataclass(frozen=True)
class Job:
    model: Footprint
    batch: Texts | None = None  # of an optimizer step
    rollouts: Sampling | None = None
    held_out_responses: Sampling | None = None
    held_out_texts: Texts | None = None
    scorer_footprints: Sequence[ScorerFootprint] = ()
    reference: int | None = None  # bytes, which are 0 beside a new adapter. None: there is none.
    mask_policy: int = 0
    critic: GeneratorFootprint | None = None  # a separate one; a twin has the model's own
    head_extras: int = 0  # how many of entropy and unrestricted log-probs the loss reads
    reads_teacher_logits: bool = False  # in the update
    is_second_order: bool = (
        False  # the policy steps by TRPO's rule, and the optimizer is the critic's
    )
    has_8bit_optimizer: bool = False
    saves_merged: bool = False
    loaded: int = 0  # bytes of the model that are in use already, since it came as an object
    setup: Setup = field(default_factory=Setup)
    speed: SpeedConfig = field(default_factory=SpeedConfig)
    server: tuple[torch.device, ...] | None = None  # vLLM's devices here. None: there is no server.

    @property
    def samplings(self) -> list[Sampling]:
        return [sampling for sampling in (self.rollouts, self.held_out_responses) if sampling]

    @property
    def teacher(self) -> ScorerFootprint | None:
        return next((scorer for scorer in self.scorer_footprints if scorer.teaches), None)

    def is_served(self, sampling: Sampling) -> bool:
        return self.server is not None and sampling.texts.group == 1

    @property
    def decodings(self) -> list[Sampling]:
        """The samplings that the policy does itself."""
        return [sampling for sampling in self.samplings if not self.is_served(sampling)]

    @property
    def texts(self) -> list[Texts]:
        """All that the model reads, what it learns from first."""
        every = (self.batch, self.held_out_texts, *(sampling.texts for sampling in self.samplings))
        return [texts for texts in every if texts]

    @property
    def longest(self) -> int:
        """Tokens of the largest piece that a micro-batch must hold."""
        return self.texts[0].extent.longest * self.texts[0].group

    @property
    def has_shared_prompts(self) -> bool:
        return self.batch is not None and self.batch.samples > 1 and not self.is_rescaled

    def sharers(self, sampling: Sampling | None) -> int:
        """Return the number of rows that share one copy of a prompt in the KV cache."""
        if sampling is None or not isinstance(self.model, GeneratorFootprint):
            return 1
        if sampling.turn_tokens or self.is_served(sampling):
            return 1
        _, extent, beams, samples = sampling.texts
        rows = max(beams, samples) if extent.prompt >= _WORTH_SHARING * extent.response else 1
        return rows if rows > 1 and self.model.can_share_keys else 1

    def sampling_tokens(self, sampling: Sampling, num_rows: int) -> int:
        """Return the cache tokens needed to decode so many of the longest rows together."""
        extent = sampling.texts.extent
        return cached_tokens(num_rows, extent.prompt, extent.response, self.sharers(sampling))

    def has_waiting_rows(self, plan: Plan, processes: int) -> bool:
        """Return whether a process may have more rows to sample than its cache holds."""
        return any(
            own.turn_tokens
            or self.sampling_tokens(own, ceil(own.texts.rows / processes)) > plan.sampling_tokens
            for own in self.decodings
            if own.texts.group == 1
        )

    @property
    def packs_weights(self) -> bool:
        """Whether the sampling copy has oneDNN's layout, which the compiler cannot read."""
        return can_pack(self.model.numerics) and not self.speed.compile

    @property
    def sampling_copy(self) -> int:
        """The size of the copy that sampling could read."""
        if not (self.decodings and isinstance(self.model, GeneratorFootprint)):
            return 0
        return self.model.sampling_copy(self.packs_weights)

    @property
    def has_shared_cache(self) -> bool:
        return any(self.sharers(sampling) > 1 for sampling in self.samplings)

    @property
    def is_rescaled(self) -> bool:
        """Whether a prompt's keys can depend on how long its response is."""
        length = self.model.rescaling_length
        return length is not None and any(texts.extent.longest > length for texts in self.texts)

    @property
    def has_frozen_work(self) -> bool:
        """Whether sampling computes anything that the later passes could reuse."""
        if self.rollouts is None or not isinstance(self.model, GeneratorFootprint):
            return False
        if self.rollouts.turn_tokens or self.is_served(self.rollouts):
            return False
        return self.model.frozen_states(self.rollouts.texts.extent) > 0

    @property
    def idle(self) -> list[Idle]:
        """The parts of the job that could be offloaded to the host."""
        present: dict[Idle, object] = {
            "rewards": any(scorer.can_move for scorer in self.scorer_footprints),
            "reference": self.reference,
            "mask_policy": self.mask_policy,
            "optimizer": self.batch,
            "weights": self.batch,
        }
        return [part for part, is_there in present.items() if is_there]
