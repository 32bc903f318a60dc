"""The peak of each phase of a job under a plan. All sizes are in bytes."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from onetrunk.core.types import Extent
from onetrunk.engine.config import Idle
from onetrunk.engine.memory.hardware import Hardware
from onetrunk.engine.memory.job import Job, Plan, Sampling, ScorerFootprint, Texts
from onetrunk.engine.memory.offload import OPTIMIZER_PIECES
from onetrunk.engine.memory.split import Split, is_padded
from onetrunk.model.footprint.base import Footprint
from onetrunk.model.footprint.generator import GeneratorFootprint

MIB = 2**20

# What the libraries take once they run: code, workspaces and, on a GPU, its context.
_CPU_RUNTIME, GPU_RUNTIME, _GPU_HOST_RUNTIME = 70 * MIB, 768 * MIB, 1024 * MIB

# Vocabulary-wide fp32 tensors that are alive at once, for each position.
_HEAD_COPIES, _EXTRA_COPIES, _DRAW_COPIES, _NUCLEUS_COPIES = 2.25, 2, 7, 7
_Q_COPIES, _TEACHER_COPIES, _FISHER_COPIES = 2, 3, 3
# Of the policy's trainable weights: four for conjugate gradients, and one micro-batch's gradient.
_TRUST_REGION_VECTORS = 5

_8BIT_STATE = 0.51  # two moments and their scales, as a share of the fp32 weights
_UNFUSED_COPIES = 5  # of a weight, in the step of the 8-bit optimizer on a CPU
_TENSORS_IN_FLIGHT = 2  # while loading
_BUCKET_WEIGHTS = 50_000_000  # in one of DeepSpeed's messages
# A vLLM process beside its weights and cache: its context and graphs, and when awake its passes.
_SERVER_ASLEEP, _SERVER_AWAKE, _SERVER_HOST = 2048 * MIB, 3584 * MIB, 4096 * MIB
_SERVER_SPARE_TOKENS = 1024  # for the check of its weights, and for blocks that are partly filled
_RETOKENISED = 1.25  # the most tokens that another tokenizer is expected to make of one


class Peak(NamedTuple):
    device: int
    host: int  # beside an accelerator


class Peaks:
    def __init__(self, job: Job, plan: Plan, hardware: Hardware) -> None:
        self._job = job
        self._plan = plan
        self._hardware = hardware
        self._split = Split(plan, hardware.processes)
        self._learners = [job.model, *([job.critic] if job.critic else [])]
        optimized = self._learners[job.is_second_order :]
        self._trainable = sum(model.weights.trainable for model in optimized)
        # The number of processes over which each kind of tensor is spread.
        processes, engine = hardware.processes, plan.engine
        self._weight_ways = processes if plan.is_sharded else 1
        self._gradient_ways = processes if plan.is_sharded or engine == "zero2" else 1
        self._state_ways = processes if engine != "ddp" else 1
        self.parts = self._lasting_parts()
        self._away = {} if hardware.is_cpu else {p: self._part_bytes(p) for p in plan.offload}

    @property
    def bucket(self) -> int:
        """DeepSpeed's bucket size. It stays allocated, so it is at most a block, as in FSDP."""
        block = self._job.model.weights.largest_block // 4 or _BUCKET_WEIGHTS
        given = self._job.setup.deepspeed.get("zero_optimization", {}).get("reduce_bucket_size")
        return 4 * int(given or min(_BUCKET_WEIGHTS, self._trainable // 4, block))

    @property
    def blocks(self) -> int:
        """The size of the gathered block that runs, and of the next."""
        return 2 * self._job.model.weights.largest_block

    @property
    def shares_with_server(self) -> bool:
        return not self._hardware.is_cpu and any(map(self._hardware.has, self._job.server or ()))

    @property
    def server_cache(self) -> int:
        extent = max((own.texts.extent for own in self._job.samplings), key=lambda e: e.longest)
        tokens = max(self._plan.sampling_tokens, extent.longest) + _SERVER_SPARE_TOKENS
        return tokens * self._generator.cache(extent) // extent.longest

    @property
    def server_bytes(self) -> int:
        """What the server takes of each of its GPUs while it is awake."""
        share = self._served_weights // len(self._job.server or [0])
        return _SERVER_AWAKE + share + self.server_cache

    @property
    def _served_weights(self) -> int:
        """The size of the dense weights in the run's precision."""
        weights, numerics = self._job.model.weights, self._job.model.numerics
        in_fp32 = weights.trainable + weights.merged * bool(numerics.quantization)
        return weights.frozen + in_fp32 * numerics.dtype.itemsize // 4

    def is_offloaded(self, part: str) -> bool:
        offload = self._plan.offload
        return part in offload or ("weights" in offload and part in self._weights())

    def by_phase(self) -> dict[str, Peak]:
        job = self._job
        phases = {"loading": self._loading_peak()}
        if job.rollouts:
            held = self._kept_bytes(job.rollouts)
            phases["sampling"] = self._peak(held + self._sampling_bytes(job.rollouts))
            phases["rewards"] = self._peak(held + self._reward_bytes(job.rollouts.texts))
            if job.reference is not None or job.critic:
                phases["reference"] = self._peak(held + self._reference_bytes(job.rollouts.texts))
        elif job.batch and job.reference is not None:
            phases["reference"] = self._peak(self._reference_bytes(job.batch))
        if job.batch:
            held = self._kept_bytes(job.rollouts) if job.rollouts else 0
            away = self._gradients * self._offloads_gradients
            away += self._state_bytes(job.rollouts) * job.reads_teacher_logits
            phases["update"] = self._peak(held + self._update_bytes(job.batch), away)
            if job.is_second_order and job.rollouts:
                phases["trust region"] = self._peak(
                    held + self._trust_region_bytes(job.rollouts.texts),
                    self._state_bytes(job.rollouts),
                )
        if job.held_out_responses or job.held_out_texts:
            phases["evaluation"] = self._peak(
                self._evaluation_bytes(),
                self._state_bytes(job.held_out_responses) * bool(job.teacher),
            )
        if job.batch:
            phases["saving"] = self._saving_peak()
        return phases

    def _lasting_parts(self) -> dict[str, int]:
        """Return the size of each part that lasts from phase to phase."""
        job, hardware, engine = self._job, self._hardware, self._plan.engine
        runtime = _CPU_RUNTIME if hardware.is_cpu else GPU_RUNTIME
        state = _8BIT_STATE if job.has_8bit_optimizer else 2
        has_own_copy = engine in ("zero1", "zero2") or (
            engine == "zero3" and "optimizer" in self._plan.offload
        )
        rewards, others = (
            sum(r.footprint.weights.frozen for r in self._scorers_here if r.can_move == moves)
            for moves in (True, False)
        )
        parts = {
            "libraries and data": hardware.in_use + runtime - job.loaded,
            **{name: size // self._weight_ways for name, size in self._weights().items()},
            "optimizer": round(self._trainable * (state + has_own_copy) / self._state_ways),
            "gradients": self._gradients if engine in ("ddp", "zero3") else 0,
            "rewards": rewards // self._weight_ways,
            "other models": others,
            "teacher's head": self._teacher_head,
            "vLLM, asleep": _SERVER_ASLEEP * self.shares_with_server,
        }
        return {name: size for name, size in parts.items() if size}

    @property
    def _teacher_head(self) -> int:
        """The size of its copy on the device, which shares the memory of a teacher that stays."""
        if (teacher := self._job.teacher) is None:
            return 0
        is_offloaded = "rewards" in self._plan.offload and not self._hardware.is_cpu
        moves = teacher.can_move and (self._plan.is_sharded or is_offloaded)
        return teacher.footprint.weights.outside * (moves or not self._hardware.has(teacher.device))

    def _state_bytes(self, sampling: Sampling | None) -> int:
        """Return the size of the hidden states that a teacher, or the old policy, leaves."""
        model = self._job.teacher.footprint if self._job.teacher else self._job.model
        tokens = sampling.texts.rows * sampling.texts.extent.response if sampling else 0
        return tokens * 4 * model.width

    def _weights(self) -> dict[str, int]:
        job = self._job
        is_twin = job.critic is job.model
        critic = job.critic.weights if job.critic else None
        return {
            "frozen weights": job.model.weights.frozen,
            "trainable weights": job.model.weights.trainable,
            "critic": critic.trainable + critic.frozen * (not is_twin) if critic else 0,
            "reference": job.reference or 0,
            "mask_policy": job.mask_policy,
        }

    @property
    def _gradients(self) -> int:
        return self._trainable // self._gradient_ways

    @property
    def _offloads_gradients(self) -> bool:
        return self._plan.engine == "fsdp" and "weights" in self._away

    def _part_bytes(self, part: Idle) -> int:
        if part == "weights":
            return sum(self.parts.get(name, 0) for name in self._weights())
        return self.parts.get(part, 0)

    def _gathered_bytes(self, *models: Footprint, snapshots: int = 0) -> int:
        """Return the size of the gathered weights, under sharding, and of a message's buffer."""
        if not self._plan.is_sharded:
            return 0
        root, block = _root_bytes(models), max(model.weights.largest_block for model in models)
        return root + snapshots * models[0].weights.outside_trainable + max(3 * block, root)

    @property
    def _network_gathered(self) -> int:
        """What a pass without gradients gathers. It reads at most one snapshot."""
        has_snapshot = bool(self._job.reference or self._job.mask_policy)
        return self._gathered_bytes(*self._learners, snapshots=has_snapshot)

    @property
    def _scorers_here(self) -> list[ScorerFootprint]:
        return [
            scorer for scorer in self._job.scorer_footprints if self._hardware.has(scorer.device)
        ]

    def _peak(self, work: float, host_work: int = 0) -> Peak:
        hardware, away = self._hardware, sum(self._away.values())
        device = sum(self.parts.values()) - away + round(work)
        if hardware.is_cpu:
            return Peak(device + host_work, 0)
        host = hardware.host_in_use + _GPU_HOST_RUNTIME + away + host_work
        if self._job.server:  # it sleeps with its weights there, and they are written through it
            copies = self.shares_with_server + 1
            host += self._rank_zero_bytes(_SERVER_HOST + copies * self._served_weights)
        texts = [sampling.texts for sampling in self._job.samplings]
        for scorer in self._job.scorer_footprints:
            if scorer.device.type == "cpu":
                reading = max((self._scorer_bytes(scorer, own) for own in texts), default=0)
                host += self._rank_zero_bytes(scorer.footprint.weights.frozen + round(reading))
        return Peak(device, host)

    def _away_bytes(self, part: Idle) -> int:
        return self._away.get(part, 0)

    def _loading_peak(self) -> Peak:
        """Return the peak while loading, with snapshots on the device and no optimizer state."""
        snapshots = self._away_bytes("reference") + self._away_bytes("mask_policy")
        state = self.parts.get("optimizer", 0) - self._away_bytes("optimizer")
        in_flight = _TENSORS_IN_FLIGHT * self._job.model.weights.largest
        if self._plan.is_sharded:
            models = [sum(self._weights().values())]
            models += [r.footprint.weights.frozen for r in self._scorers_here if r.can_move]
            return self._peak(
                self._network_gathered - state, self._rank_zero_bytes(max(models) + in_flight)
            )
        return self._peak(snapshots - state + in_flight * (not self._hardware.is_cpu), in_flight)

    def _rank_zero_bytes(self, size: int) -> int:
        """Return each rank's part of rank 0's host memory. Beside GPUs, they pool their limits."""
        return size if self._hardware.is_cpu else size // self._hardware.neighbours

    def _saving_peak(self) -> Peak:
        weights = self._job.model.weights
        merged = weights.merged if self._job.saves_merged else 0
        is_whole = self._job.saves_merged or not weights.merged
        is_copied = self._plan.is_sharded or not self._hardware.is_cpu
        copied = (weights.trainable + weights.frozen * is_whole) * is_copied
        return self._peak(
            2 * weights.largest * self._plan.is_sharded, self._rank_zero_bytes(merged + copied)
        )

    def _kept_bytes(self, sampling: Sampling) -> int:
        """Return the size of what sampling keeps for the later passes."""
        rows, extent, *_ = sampling.texts
        frozen = self._generator.frozen_states(extent) * self._plan.cache_frozen
        # Where rows have come from other processes, a share's allowed sets are copied.
        sets = extent.response * sampling.set_bytes * min(self._hardware.processes, 2)
        return self._split.own_rows(rows) * (frozen + sets)

    def _sampling_bytes(self, sampling: Sampling) -> float:
        if not (sampling.turn_tokens or self._job.is_served(sampling)):
            return self._decoding_bytes(sampling)
        # The policy then reads the responses once more.
        texts, copies = sampling.texts, _DRAW_COPIES + _NUCLEUS_COPIES * sampling.has_top_p
        scoring = self._reference_bytes(texts) + self._head_bytes(texts, copies - _HEAD_COPIES)
        if not self._job.is_served(sampling):
            return max(scoring, self._decoding_bytes(sampling))
        checking = self._reference_bytes(Texts(1, texts.extent))
        return max(
            scoring, checking + (self.server_bytes - _SERVER_ASLEEP) * self.shares_with_server
        )

    def _decoding_bytes(self, sampling: Sampling) -> float:
        model, plan, extent = self._generator, self._plan, sampling.texts.extent
        sharers = self._job.sharers(sampling)
        rows, most_rows, each = self._split.decoded(sampling, sharers)
        cache = (1 + sampling.masked) * max(rows * model.cache(each), model.cache(extent))
        if sampling.turn_tokens:  # as much again is kept between turns, and a turn may be long
            cache *= 2 + sampling.turn_tokens / extent.longest
        frozen = rows * model.frozen_states(extent) * plan.cache_frozen
        copies = _DRAW_COPIES + _NUCLEUS_COPIES * sampling.has_top_p + _Q_COPIES * model.has_q_heads
        drawing = most_rows * 4 * model.vocabulary * copies
        distinct = ceil(most_rows / sharers) * self._hardware.processes
        prompts = Texts(distinct, sampling.prompts._replace(response=1))
        prefill = self._pass_bytes(model, prompts)
        # Prompts that have been read wait in a cache of their own until their rows have slots.
        waiting = self._split.micro_batch_rows(prompts) * model.cache(prompts.extent)
        cache += (1 + sampling.masked) * waiting
        extra = self._away_bytes("mask_policy") * sampling.masked + self._network_gathered
        extra += self._cast_bytes(model, all_blocks=plan.keep_gathered)
        extra += self._head_cast(model) * sampling.masked
        extra += self._job.sampling_copy * plan.sampling_copy
        if plan.is_sharded and plan.keep_gathered:
            weights = model.weights
            extra += weights.frozen + weights.trainable - weights.outside
            extra += self._job.mask_policy * sampling.masked
        # A graph keeps its own memory while the prompts of waiting rows are read.
        adds = not self._hardware.is_cpu and self._job.has_waiting_rows(plan, self._split.processes)
        return cache + frozen + (drawing + prefill if adds else max(drawing, prefill)) + extra

    def _reward_bytes(self, texts: Texts) -> float:
        visiting = max((r.footprint.weights.frozen for r in self._scorers_here), default=0)
        reading = max(
            (self._scorer_bytes(scorer, texts) for scorer in self._scorers_here), default=0
        )
        if self._plan.is_sharded:
            movers = [scorer.footprint for scorer in self._scorers_here if scorer.can_move]
            return reading + max(map(self._gathered_bytes, movers), default=0)
        return reading + min(visiting, self._away_bytes("rewards"))

    def _scorer_bytes(self, scorer: ScorerFootprint, texts: Texts) -> float:
        if scorer.teaches:
            prompts = self._split.round_prompt_tokens(texts) * scorer.footprint.prefix
            return max(self._pass_bytes(scorer.footprint, texts), self._head_bytes(texts)) + prompts
        extent = texts.extent
        prompt = scorer.prompt_tokens or extent.prompt * _RETOKENISED
        tokens = min(round(prompt + extent.response * _RETOKENISED), scorer.context)
        return self._pass_bytes(scorer.footprint, Texts(texts.rows, Extent(tokens, 0, tokens, 1)))

    def _reference_bytes(self, texts: Texts) -> float:
        passes = (self._pass_bytes(own, texts) + self._cast_bytes(own) for own in self._learners)
        held = self._prefix_bytes(texts) + self._away_bytes("reference") + self._network_gathered
        return max(*passes, self._head_bytes(texts)) + held

    def _update_bytes(self, batch: Texts) -> float:
        job, model, plan = self._job, self._job.model, self._plan
        rows = self._split.micro_batch_rows(batch)
        padded = self._split.shares_prompts(batch) or is_padded(batch, rows)
        learners = self._learners[job.is_second_order :]
        costs = [own.learning(batch.extent, padded, plan.checkpointing) for own in learners]
        kept = rows * sum(cost.kept for cost in costs)
        kept += 2 * self._prefix_bytes(batch) * len(self._learners)  # with their gradients
        kept += sum(self._cast_bytes(m, all_blocks=not plan.checkpointing) for m in self._learners)
        # A weight's new gradient is whole before it is added to the sum.
        weights, in_place = model.weights, self._sums_in_place
        incoming = weights.largest_trainable_inside if in_place else weights.largest_trainable
        head = self._head_bytes(
            batch, _EXTRA_COPIES * job.head_extras + _TEACHER_COPIES * job.reads_teacher_logits
        )
        if self._split.positions(batch) > plan.head_tokens and not in_place:
            head += model.head_sum
        backward = rows * max(cost.backward for cost in costs) + model.weights.unpacked
        passing = max(kept + max(head, backward), self._pass_bytes(model, batch))
        gradients = 0 if "gradients" in self.parts or self._offloads_gradients else self._gradients
        is_even = batch.extent.shortest == batch.extent.longest
        if (
            is_even
            and rows == self._split.own_rows(batch.rows)
            and not self._split.shares_prompts(batch)
        ):
            # In a single micro-batch, the gradients take the place of the activations.
            passing -= min(passing, gradients) / 2
        if plan.is_sharded:
            return gradients + max(self._sharded_backward_bytes(passing), self._step_bytes())
        return gradients + max(passing + incoming + self._reduction_bytes(), self._step_bytes())

    def _trust_region_bytes(self, texts: Texts) -> float:
        """Return the peak of a product with the Fisher matrix."""
        model, rows = self._generator, self._split.micro_batch_rows(texts._replace(samples=1))
        cost = model.second_order(texts.extent, is_padded(texts, rows))
        head = self._head_bytes(texts, _FISHER_COPIES) + model.trainable_head
        vectors = _TRUST_REGION_VECTORS * model.weights.trainable
        return vectors + rows * cost.kept + max(head, rows * cost.backward)

    @property
    def _sums_in_place(self) -> bool:
        """Whether the output layer and the embedding add straight to their gradient's sum."""
        is_rounded = self._job.model.numerics.is_mixed and not self._hardware.is_cpu
        return self._plan.engine in ("none", "ddp") and not is_rounded

    def _reduction_bytes(self) -> int:
        """Return the size of ZeRO's gradients on their way into shards."""
        weights, engine = self._job.model.weights, self._plan.engine
        in_flight = 2 * max(self.bucket, weights.largest_trainable)  # a large weight goes alone
        part = self._trainable // self._state_ways * (engine == "zero1")
        return part + in_flight * engine.startswith("zero")

    def _sharded_backward_bytes(self, passing: float) -> float:
        """Return the peak of a pass with its gathered weights, whole gradients and messages."""
        root = _root_bytes(self._learners)
        weights = [model.weights for model in self._learners]
        gradient = sum(own.outside_trainable for own in weights)
        # The block that runs, its gradient, the next one, and the last one's gradient as it leaves.
        blocks = 4 * max(own.largest_block for own in weights)
        # A tied embedding's second gradient comes last, when the activations are gone.
        ending = min(gradient, max(own.largest_trainable for own in weights))
        if self._plan.engine == "zero3":
            blocks += 2 * self.bucket
            ending *= 2  # its message
            passing += max(root - gradient - blocks, 0)  # the root is gathered again for backward
        # Before and after, the root's weights or its gradient are copied into a message.
        return max(root + gradient + blocks + max(passing, ending), 2 * root + blocks)

    def _step_bytes(self) -> float:
        largest, state = self._job.model.weights.largest_trainable, self._away_bytes("optimizer")
        if self._plan.engine not in ("none", "ddp"):  # their optimizer runs where its state is
            return self._trainable / self._state_ways * (self._plan.engine in ("zero1", "zero2"))
        if self._job.has_8bit_optimizer and self._hardware.is_cpu:
            return _UNFUSED_COPIES * largest
        return min(state, state / OPTIMIZER_PIECES + 2 * largest)

    def _evaluation_bytes(self) -> float:
        job, peaks = self._job, [0.0]
        if (sampling := job.held_out_responses) is not None:
            work = [self._sampling_bytes(sampling), self._reward_bytes(sampling.texts)]
            if job.reference is not None:
                work.append(self._reference_bytes(sampling.texts))
            if job.teacher:
                comparing = self._head_bytes(sampling.texts, _TEACHER_COPIES - _HEAD_COPIES + 2)
                work.append(self._reference_bytes(sampling.texts) + comparing)
            peaks.append(self._kept_bytes(sampling) + max(work))
        if (texts := job.held_out_texts) is not None:
            reading = self._pass_bytes(job.model, texts) + self._cast_bytes(job.model)
            held = self._prefix_bytes(texts) + self._away_bytes("reference")
            peaks.append(max(reading, self._head_bytes(texts)) + (held + self._network_gathered))
        return max(peaks)

    def _pass_bytes(self, model: Footprint, texts: Texts) -> float:
        rows = self._split.micro_batch_rows(texts)
        return rows * model.reading(texts.extent, is_padded(texts, rows)) + model.weights.unpacked

    def _cast_bytes(self, model: Footprint, all_blocks: bool = False) -> int:
        """Return the size of the 16-bit weight copies. A sharded block's are dropped with it."""
        casts = model.weights.casts
        if self._plan.is_sharded and not all_blocks:
            casts = min(casts, model.weights.largest_block // 2)
        return casts + self._head_cast(model)

    def _head_cast(self, model: Footprint) -> int:
        return model.trainable_head // 2 * (model.numerics.is_mixed and not self._hardware.is_cpu)

    def _head_bytes(self, texts: Texts, more_copies: float = 0) -> float:
        if not isinstance(model := self._job.model, GeneratorFootprint):
            return 0
        positions = min(self._plan.head_tokens, self._split.positions(texts))
        copies = _HEAD_COPIES + model.caps_logits + more_copies + _Q_COPIES * model.has_q_heads
        return positions * 4 * model.vocabulary * copies

    def _prefix_bytes(self, texts: Texts) -> int:
        model, split = self._job.model, self._split
        # A recurrent state is there for each prompt, and for each row of a micro-batch.
        rows = split.positions(texts) // max(texts.extent.response, 1)
        states = (rows + ceil(split.own_rows(texts.rows) / texts.samples)) * model.recurrent_state
        keys = split.round_prompt_tokens(texts) * model.prefix
        return keys + states * split.shares_prompts(texts)

    @property
    def _generator(self) -> GeneratorFootprint:
        assert isinstance(self._job.model, GeneratorFootprint)
        return self._job.model


def _root_bytes(models: Sequence[Footprint]) -> int:
    """Return the size of the weights outside the blocks. A twin adds only those that train."""
    frozen = sum(model.weights.outside - model.weights.outside_trainable for model in set(models))
    return frozen + sum(model.weights.outside_trainable for model in models)
