"""The peak of each phase of a job under a plan. All sizes are in bytes."""

from math import ceil
from typing import NamedTuple

from onetrunk.model.footprint import Footprint
from onetrunk.model.generator_footprint import GeneratorFootprint
from onetrunk.runtime.config import Idle
from onetrunk.runtime.hardware import Hardware
from onetrunk.runtime.job import Job, Plan, Rater, Sampling, Texts
from onetrunk.runtime.offload import OPTIMIZER_PIECES
from onetrunk.types import Extent

MIB = 2**20

# What the libraries take once they run: code, workspaces and, on a GPU, its context.
_CPU_RUNTIME, GPU_RUNTIME, _GPU_HOST_RUNTIME = 70 * MIB, 768 * MIB, 1024 * MIB

# Vocabulary-wide fp32 tensors that are alive at once, for each position.
_HEAD_COPIES, _ENTROPY_COPIES, _DRAW_COPIES, _SORT_COPIES = 3.25, 2, 7, 7

_8BIT_STATE = 0.51  # two moments and their scales, as a share of the fp32 weights
_UNFUSED_COPIES = 5  # of a weight, in the step of the 8-bit optimizer on a CPU
_TENSORS_IN_FLIGHT = 2  # while loading
_RETOKENISED = 1.25  # the most tokens that another tokenizer is expected to make of one


class Peak(NamedTuple):
    device: int
    host: int  # beside an accelerator


class Peaks:
    def __init__(self, job: Job, plan: Plan, hardware: Hardware) -> None:
        self._job = job
        self._plan = plan
        self._hardware = hardware
        self._learners = [job.model, *([job.critic] if job.critic else [])]
        self._trainable = sum(model.weights.trainable for model in self._learners)
        self.parts = self._parts()
        self._away = {part: self.parts.get(part, 0) for part in plan.offload if not hardware.is_cpu}

    def by_phase(self) -> dict[str, Peak]:
        job = self._job
        phases = {"loading": self._loading()}
        if job.rollouts:
            held = self._held(job.rollouts)
            phases["sampling"] = self._peak(held + self._sampling(job.rollouts))
            phases["rewards"] = self._peak(held + self._rating(job.rollouts.texts))
            phases["reference"] = self._peak(held + self._referring(job.rollouts.texts))
        if job.batch:
            held = self._held(job.rollouts) if job.rollouts else 0
            phases["update"] = self._peak(held + self._updating(job.batch))
        if job.held_out_responses or job.held_out_texts:
            phases["evaluation"] = self._peak(self._evaluating())
        if job.batch:
            phases["saving"] = self._saving()
        return phases

    def _parts(self) -> dict[str, int]:
        """What lasts from phase to phase."""
        job, hardware = self._job, self._hardware
        is_twin = job.critic is job.model
        critic = job.critic.weights if job.critic else None
        sharded = {
            "frozen weights": job.model.weights.frozen,
            "trainable weights": job.model.weights.trainable,
            "critic": critic.trainable + critic.frozen * (not is_twin) if critic else 0,
            "reference": job.reference,
            "mask_policy": job.mask_policy,
            "optimizer": round(self._trainable * (_8BIT_STATE if job.has_8bit_optimizer else 2)),
            "rewards": sum(r.footprint.weights.frozen for r in self._raters_here if r.can_move),
            "other models": sum(
                r.footprint.weights.frozen for r in self._raters_here if not r.can_move
            ),
        }
        runtime = _CPU_RUNTIME if hardware.is_cpu else GPU_RUNTIME
        parts = {"libraries and data": hardware.in_use + runtime - job.loaded}
        parts |= {name: size // hardware.processes for name, size in sharded.items() if size}
        if hardware.processes > 1:
            weights = job.model.weights
            parts["gathered weights"] = 2 * (weights.largest_block + weights.largest)
        return parts

    @property
    def _raters_here(self) -> list[Rater]:
        return [rater for rater in self._job.raters if rater.device == self._hardware.device]

    def _peak(self, work: float, host_work: int = 0) -> Peak:
        hardware, away = self._hardware, sum(self._away.values())
        device = sum(self.parts.values()) - away + round(work)
        if hardware.is_cpu:
            return Peak(device + host_work, 0)
        host = hardware.host_in_use + _GPU_HOST_RUNTIME + away + host_work
        texts = [sampling.texts for sampling in self._job.samplings]
        for rater in self._job.raters:
            if rater.device.type == "cpu":
                reading = max((self._rater_reading(rater, own) for own in texts), default=0)
                host += rater.footprint.weights.frozen + round(reading)
        return Peak(device, host)

    def _visiting(self, part: Idle) -> int:
        return self._away.get(part, 0)

    def _loading(self) -> Peak:
        """Snapshots are made on the device, and optimizer state comes later."""
        snapshots = self._visiting("reference") + self._visiting("mask_policy")
        state = self.parts.get("optimizer", 0) - self._visiting("optimizer")
        in_flight = _TENSORS_IN_FLIGHT * self._job.model.weights.largest
        return self._peak(snapshots - state + in_flight * (not self._hardware.is_cpu), in_flight)

    def _saving(self) -> Peak:
        weights = self._job.model.weights
        merged = weights.merged if self._job.saves_merged else 0
        is_whole = self._job.saves_merged or not weights.merged
        copied = 0 if self._hardware.is_cpu else weights.trainable + weights.frozen * is_whole
        return self._peak(0, merged + copied)

    def _held(self, sampling: Sampling) -> int:
        """What sampling leaves for the passes after it."""
        rows, extent, _ = sampling.texts
        frozen = self._generator.frozen_states(extent) * self._plan.cache_frozen
        return self._share(rows) * (frozen + extent.response * sampling.set_bytes)

    def _sampling(self, sampling: Sampling) -> float:
        model, plan, extent = self._generator, self._plan, sampling.texts.extent
        rows = self._rows(sampling.texts, plan.sampling_tokens)
        readers = 1 + sampling.masked
        lasting = readers * model.cache(extent) + model.frozen_states(extent) * plan.cache_frozen
        # Short prompts leave room for more rows, and each has a whole vocabulary.
        shortest = sampling.prompts.shortest + extent.response
        fitting = min(plan.sampling_tokens // shortest, self._share(sampling.texts.rows))
        copies = _DRAW_COPIES + _SORT_COPIES * sampling.sorts
        drawing = max(rows, fitting) * 4 * model.vocabulary * copies
        prefill = self._reading(model, Texts(ceil(rows), sampling.prompts._replace(response=1)))
        extra = self._casts(model) + self._visiting("mask_policy") * sampling.masked
        return rows * lasting + max(drawing, prefill) + extra

    def _rating(self, texts: Texts) -> float:
        visiting = max((r.footprint.weights.frozen for r in self._raters_here), default=0)
        reading = max((self._rater_reading(rater, texts) for rater in self._raters_here), default=0)
        return reading + min(visiting, self._visiting("rewards"))

    def _rater_reading(self, rater: Rater, texts: Texts) -> float:
        extent = texts.extent
        prompt = rater.prompt_tokens or extent.prompt * _RETOKENISED
        tokens = min(round(prompt + extent.response * _RETOKENISED), rater.context)
        return self._reading(rater.footprint, Texts(texts.rows, Extent(tokens, 0, tokens, 1)))

    def _referring(self, texts: Texts) -> float:
        passes = (self._reading(model, texts) + self._casts(model) for model in self._learners)
        return max(*passes, self._head(texts)) + self._visiting("reference")

    def _updating(self, batch: Texts) -> float:
        model, plan = self._job.model, self._plan
        rows = self._rows(batch, plan.micro_batch_tokens)
        padded = _is_padded(batch, rows)
        costs = [own.learning(batch.extent, padded, plan.checkpointing) for own in self._learners]
        kept = rows * sum(cost.kept for cost in costs)
        kept += sum(self._casts(own) for own in self._learners)
        # A weight's new gradient is whole before it is added to the sum.
        incoming = model.weights.largest_trainable
        head = self._head(batch, _ENTROPY_COPIES * self._job.entropy)
        if self._positions(batch) > plan.head_tokens:
            head += model.head_sum
        backward = rows * max(cost.backward for cost in costs) + model.weights.unpacked
        passing = max(kept + max(head, backward), self._reading(model, batch))
        gradients = self._trainable / self._hardware.processes
        if rows == self._share(batch.rows) and batch.extent.shortest == batch.extent.longest:
            # In a single micro-batch, the gradients take the place of the activations.
            passing -= min(passing, gradients) / 2
        return gradients + max(passing + incoming, self._stepping())

    def _stepping(self) -> float:
        largest, state = self._job.model.weights.largest_trainable, self._visiting("optimizer")
        if self._job.has_8bit_optimizer and self._hardware.is_cpu:
            return _UNFUSED_COPIES * largest
        return min(state, state / OPTIMIZER_PIECES + 2 * largest)

    def _evaluating(self) -> float:
        job, peaks = self._job, [0.0]
        if (sampling := job.held_out_responses) is not None:
            work = [self._sampling(sampling), self._rating(sampling.texts)]
            if job.rollouts:
                work.append(self._referring(sampling.texts))
            peaks.append(self._held(sampling) + max(work))
        if (texts := job.held_out_texts) is not None:
            peaks += [self._reading(job.model, texts) + self._casts(job.model), self._head(texts)]
        return max(peaks)

    def _reading(self, model: Footprint, texts: Texts) -> float:
        rows = self._rows(texts, self._plan.micro_batch_tokens)
        return rows * model.reading(texts.extent, _is_padded(texts, rows)) + model.weights.unpacked

    def _casts(self, model: Footprint) -> int:
        """A GPU rounds the head's weights too."""
        is_rounded = model.numerics.is_mixed and not self._hardware.is_cpu
        return model.weights.casts + model.trainable_head // 2 * is_rounded

    def _positions(self, texts: Texts) -> int:
        """The most response tokens in a micro-batch."""
        rows = max(self._plan.micro_batch_tokens // texts.extent.shortest, 1)
        return min(rows, texts.rows) * texts.extent.response

    def _head(self, texts: Texts, more_copies: float = 0) -> float:
        if not isinstance(model := self._job.model, GeneratorFootprint):
            return 0
        positions = min(self._plan.head_tokens, self._positions(texts))
        return positions * 4 * model.vocabulary * (_HEAD_COPIES + more_copies)

    def _rows(self, texts: Texts, budget: int) -> float:
        """In one piece, counted in sequences of the greatest length."""
        _, extent, group = texts
        fitting = min(budget / (extent.longest * group), budget // (extent.shortest * group))
        return min(max(fitting, 1) * group, self._share(texts.rows))

    def _share(self, rows: int) -> int:
        return ceil(rows / self._hardware.processes)

    @property
    def _generator(self) -> GeneratorFootprint:
        assert isinstance(self._job.model, GeneratorFootprint)
        return self._job.model


def _is_padded(texts: Texts, rows: float) -> bool:
    return rows > 1 and texts.extent.shortest < texts.extent.longest
