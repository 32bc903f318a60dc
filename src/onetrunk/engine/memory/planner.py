"""Choosing the fastest plan that fits."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil, inf
from typing import Any, NamedTuple

from onetrunk.core.errors import UsageError
from onetrunk.engine.config import EngineKind, Idle, MemoryConfig
from onetrunk.engine.memory.hardware import Hardware
from onetrunk.engine.memory.job import SHARDING, Job, Plan
from onetrunk.engine.memory.peaks import Peak, Peaks
from onetrunk.model.footprint.generator import GeneratorFootprint

# What each saving adds to a step's time, as a share. Only their order has to be right.
_CHECKPOINTING, _FROZEN_AGAIN, _NO_SAMPLING_COPY = 0.25, 0.5, 0.1
_OFFLOADING: dict[Idle, float] = {
    "rewards": 0.01,
    "mask_policy": 0.02,
    "reference": 0.02,
    "optimizer": 0.15,  # it travels both ways, in every optimizer step
    "weights": 0.6,
}
_ENGINES: dict[EngineKind, float] = {"zero1": 0.02, "zero2": 0.05, "fsdp": 0.15, "zero3": 0.2}
_GATHERING_EACH_TOKEN = 3.0
_SHARING = 0.05  # its own passes and masks, which a short prompt does not repay
# And what pieces of the useful size still add. It doubles as they halve.
_MICRO_BATCHES, _HEAD_CHUNKS, _SAMPLING_BATCHES = 0.05, 0.02, 0.05

# As a factor on a phase's tensors: the room that an allocator must have, and that it can use.
_CPU_NEEDS, _CPU_USES, _GPU_NEEDS = 1.05, 1.08, 1.08
LEAST_HEAD_TOKENS = 16
_PASSES_A_STEP = 5  # over each prompt, where evaluation has one


class _Useful(NamedTuple):
    """Beyond these sizes, memory buys next to no speed."""

    micro_batch_tokens: int
    head_tokens: int
    sampling_rows: int


@dataclass(frozen=True)
class Forecast:
    job: Job
    plan: Plan
    hardware: Hardware

    @cached_property
    def peaks(self) -> Peaks:
        return Peaks(self.job, self.plan, self.hardware)

    @cached_property
    def phases(self) -> dict[str, Peak]:
        return self.peaks.by_phase()

    @property
    def settings(self) -> dict[str, Any]:
        """The plan's keys that matter to this job."""
        job = self.job
        matters = {
            "sampling_tokens": job.samplings,
            "head_tokens": isinstance(job.model, GeneratorFootprint),
            "cache_frozen": job.has_frozen_work,
            "share_prompts": job.has_shared_prompts,
            "sampling_copy": job.sampling_copy,
            "offload": not self.hardware.is_cpu or self.plan.offload,
            "keep_gathered": self.plan.is_sharded and job.decodings,
            "engine": False,
        }
        return {key: v for key, v in asdict(self.plan).items() if matters.get(key, True)}

    @property
    def in_use_bytes(self) -> int:
        return max(peak.device for peak in self.phases.values())

    @property
    def needed_bytes(self) -> int:
        return round(self.in_use_bytes * (_CPU_NEEDS if self.hardware.is_cpu else _GPU_NEEDS))

    @property
    def peak_bytes(self) -> int:
        """The peak, including freed memory that the allocator keeps for speed or in fragments."""
        roomy = round(self.in_use_bytes * _CPU_USES) if self.hardware.is_cpu else 0
        return max(self.needed_bytes, min(roomy, self.hardware.limit))

    @property
    def steady_bytes(self) -> int:
        """The peak without loading and saving, in which rank 0 alone holds a sharded model."""
        apart = ("loading", "saving") if self.plan.is_sharded else ()
        steady = [peak.device for phase, peak in self.phases.items() if phase not in apart]
        return self.peak_bytes * max(steady, default=self.in_use_bytes) // self.in_use_bytes

    @property
    def host_bytes(self) -> int:
        return max(peak.host for peak in self.phases.values())

    @property
    def fits(self) -> bool:
        host_limit = self.hardware.host_limit or inf
        return self.needed_bytes <= self.hardware.limit and self.host_bytes <= host_limit


class Planner:
    def __init__(self, job: Job, config: MemoryConfig, hardware: Hardware) -> None:
        if job.model.numerics.quantization:
            job = _without_sharding(job, "model.name: quantised weights cannot be sharded")
        if config.sampling_copy is True:
            job = _without_sharding(job, "memory.sampling_copy: sharded weights cannot be copied")
        self._job = job
        self._hardware = hardware
        self._given: dict[str, Any] = {key: value for key, value in config if value != "auto"}
        self._useful = _useful_sizes(job, hardware)
        if self._given.get("share_prompts") and job.is_rescaled:
            raise UsageError(
                "memory.share_prompts: this model encodes a prompt in another way once its text "
                f"has more than {job.model.rescaling_length} tokens, as some do. Leave the key out."
            )

    def best(self) -> Forecast:
        """Return the fastest plan that fits, or else the leanest, which does not."""
        leanest = self.leanest()
        if leanest.needed_bytes > self._hardware.limit:
            return leanest
        best, least_cost = leanest, inf
        for plan in sorted(self._list_plans(), key=self._estimate_cost):
            if self._estimate_cost(plan) >= least_cost:
                break
            if self._forecast(plan).fits:
                plan, sampling_cost = self._widen_sampling(plan)
                if (cost := self._estimate_cost(plan) + sampling_cost) < least_cost:
                    best, least_cost = self._forecast(plan), cost
        return best

    def leanest(self) -> Forecast:
        plans = [
            Plan(**{key: values[-1] for key, values in options.items()} | lean)
            for options in map(self._list_options, self._job.setup.engines)
            # Either can cost memory: where a single block trains, and where a row fits alone.
            for lean in (
                {"checkpointing": on, "share_prompts": shares}
                for on, shares in product(options["checkpointing"], options["share_prompts"])
            )
        ]
        return min(map(self._forecast, plans), key=lambda forecast: forecast.in_use_bytes)

    def _forecast(self, plan: Plan) -> Forecast:
        return Forecast(self._job, plan, self._hardware)

    def _list_options(self, engine: EngineKind) -> dict[str, Sequence[Any]]:
        """List each key's values, from the fastest to the leanest. Sampling is widened later."""
        job, useful = self._job, self._useful
        offloads = job.setup.offload_choices(engine, job.idle)
        longest = min(job.longest, useful.micro_batch_tokens)
        can_copy = job.sampling_copy and engine not in SHARDING
        options: dict[str, Sequence[Any]] = {
            "sampling_tokens": [self._sampling_tokens(1)],
            "micro_batch_tokens": [
                useful.micro_batch_tokens,
                *(longest * rows for rows in _count_down(useful.micro_batch_tokens // longest, 1)),
            ],
            "head_tokens": _count_down(useful.head_tokens, LEAST_HEAD_TOKENS, 1 / 2),
            "cache_frozen": [True, False] if job.has_frozen_work else [False],
            "share_prompts": [True, False] if job.has_shared_prompts else [False],
            "sampling_copy": [True, False] if can_copy else [False],
            "checkpointing": [False, True] if job.batch and not job.is_second_order else [False],
            "offload": offloads[:1] if self._hardware.is_cpu else offloads,
            "keep_gathered": [True, False] if engine in SHARDING and job.decodings else [False],
            "engine": [engine],
        }
        given = self._given | {"offload": tuple(self._given.get("offload", ()))}
        return {key: [given[key]] if key in self._given else v for key, v in options.items()}

    def _list_plans(self) -> Iterator[Plan]:
        for options in map(self._list_options, self._job.setup.engines):
            for values in product(*options.values()):
                yield Plan(**dict(zip(options, values, strict=True)))

    def _estimate_cost(self, plan: Plan) -> float:
        useful, batch = self._useful, self._job.batch
        share = ceil(batch.rows / self._hardware.processes) if batch else 0
        whole = share * batch.extent.longest if batch else inf
        gathers = plan.is_sharded and not plan.keep_gathered and bool(self._job.decodings)
        lacks_copy = self._job.sampling_copy > 0 and not plan.sampling_copy
        sampling = _GATHERING_EACH_TOKEN * gathers + _NO_SAMPLING_COPY * lacks_copy
        return (
            _MICRO_BATCHES * useful.micro_batch_tokens / min(plan.micro_batch_tokens, whole)
            + _HEAD_CHUNKS * useful.head_tokens / plan.head_tokens
            + _CHECKPOINTING * plan.checkpointing
            + _FROZEN_AGAIN * (self._job.has_frozen_work and not plan.cache_frozen)
            + (_SHARING if plan.share_prompts else self._repeated_work)
            + sum(_OFFLOADING[part] for part in plan.offload)
            + _ENGINES.get(plan.engine, 0)
            + sampling * (1 if self._job.rollouts else 1 / 20)
        )

    @property
    def _repeated_work(self) -> float:
        """The extra work, as a share, of reading a prompt again for each of its rows."""
        if (batch := self._job.batch) is None:
            return 0
        return 1 / (1 - batch.extent.prompt / batch.extent.longest * (1 - 1 / batch.samples)) - 1

    def _widen_sampling(self, plan: Plan) -> tuple[Plan, float]:
        """Return the plan with the widest useful or free sampling batch, and that batch's cost."""
        if not self._job.samplings or "sampling_tokens" in self._given:
            return plan, 0
        processes = self._hardware.processes
        counts = [ceil(sampling.texts.rows / processes) for sampling in self._job.samplings]
        useful = min(self._useful.sampling_rows, counts[0])
        paid_for = self._forecast(plan).in_use_bytes
        # Rows are the first sampling's. Another's may each need more, as when they share no prompt.
        enough = max(map(self._job.sampling_tokens, self._job.samplings, counts))
        most = bisect_left(range(enough), enough, key=self._sampling_tokens)

        def widen(rows: int) -> Plan:
            return replace(plan, sampling_tokens=min(self._sampling_tokens(rows), enough))

        def is_too_many(rows: int) -> bool:
            forecast = self._forecast(widen(rows))
            return not forecast.fits or (rows > useful and forecast.in_use_bytes > paid_for)

        rows = max(bisect_left(range(1, most + 1), True, key=is_too_many), 1)
        if rows < counts[0]:  # as many batches, but of equal size and of whole groups
            samples = self._job.samplings[0].texts.samples
            unit = samples if rows >= samples else 1
            rows = unit * ceil(ceil(counts[0] / unit) / ceil(counts[0] / (rows // unit * unit)))
        return widen(rows), _SAMPLING_BATCHES * max(useful / rows - 1, 0)

    def _sampling_tokens(self, rows: int) -> int:
        samplings = self._job.samplings
        return self._job.sampling_tokens(samplings[0], rows) if samplings else 1


def _useful_sizes(job: Job, hardware: Hardware) -> _Useful:
    if not hardware.is_cpu:  # until the arithmetic outweighs launching the kernels
        return _Useful(max(2**24 // job.model.width, 2048), 2048, 512)
    # Each new token reads every weight once for the whole batch. That counts for less, the more of
    # the step goes to reading prompts.
    _, extent, _, samples = job.samplings[0].texts if job.samplings else job.texts[0]
    share = samples * extent.response / extent.longest * (1 if job.rollouts else _PASSES_A_STEP)
    # Each pass adds a whole gradient to the sum of those that train. An adapter's is next to none.
    return _Useful(768 if job.model.weights.merged else 1152, 256, ceil(48 * min(share, 1)))


def _count_down(most: int, least: int, ratio: float = 3 / 4) -> list[int]:
    sizes = [most]
    while sizes[-1] > least:
        sizes.append(max(int(sizes[-1] * ratio), least))
    return sizes


def _without_sharding(job: Job, reason: str) -> Job:
    """Rule out the engines that shard weights."""
    if not (engines := tuple(engine for engine in job.setup.engines if engine not in SHARDING)):
        raise UsageError(f"{reason}. Use ddp, or ZeRO 1 or 2.")
    return replace(job, setup=replace(job.setup, engines=engines))
