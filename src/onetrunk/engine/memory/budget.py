"""Holding the process to its memory plan, and shrinking the plan if an allocation fails."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Literal, TypeVar

import torch

from onetrunk.core.errors import UsageError, is_out_of_memory
from onetrunk.engine import ranks
from onetrunk.engine.memory.allocator import Ceiling, keep_freed_memory, return_freed_memory
from onetrunk.engine.memory.hardware import release_unused
from onetrunk.engine.memory.job import Plan
from onetrunk.engine.memory.peaks import GPU_RUNTIME
from onetrunk.engine.memory.planner import LEAST_HEAD_TOKENS, Forecast
from onetrunk.model.patches.libraries import without_cudnn_attention, without_int8_warnings

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Work = Literal["sampling", "scoring", "the update"]

# Pages that are handed back must be faulted in again, which can cost a tenth of a step. So under a
# limit of at least `_ROOMY` times the plan, the heap may grow to `_SLACK` times the plan first.
# A heap that fragments, as under LoRA, does reach that size, so the plan is low by as much.
_ROOMY, _SLACK = 1.5, 1.04


class Budget:
    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast
        self.job = forecast.job
        self.plan = forecast.plan
        hardware = forecast.hardware
        self._device = hardware.device
        self._ceiling = None
        self._share: float | None = None  # of the GPU's memory
        self._settings: ExitStack | None = None
        if hardware.is_cpu and self.plan.offload:
            logger.warning("memory.offload saves nothing on a CPU, whose memory is the host's.")
        if absent := [part for part in self.plan.offload if part not in self.job.idle]:
            logger.warning(f"memory.offload: this job has nothing to move for {', '.join(absent)}.")
        if hardware.is_cpu:
            has_room = hardware.limit >= _ROOMY * forecast.peak_bytes
            size = round(forecast.steady_bytes * (_SLACK if has_room else 1))
            self._ceiling = Ceiling(size, hardware.limit)
        elif hardware.is_rationed:
            # The allocator then frees its cache, or fails, rather than go beyond the limit.
            total = torch.cuda.get_device_properties(self._device).total_memory
            self._share = min((hardware.limit - GPU_RUNTIME) / total, 1.0)

    def release(self) -> None:
        """Restore the allocators' settings, until more work changes them again."""
        if self._settings is not None:
            self._settings.close()
        self._settings = None

    def attempt(self, kind: Work, work: Callable[[], Result]) -> Result:
        """Retry `work` under smaller plans until it fits. It must reread them and fail cleanly."""
        if self._ceiling:  # not before, so that what loading frees goes back to the system
            keep_freed_memory()
        while True:
            try:
                with self._enforcing():
                    return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.plan.is_sharded or (kind == "the update" and self.plan.engine != "none"):
                    raise _oom_error(f"in {kind}, which the engine cannot start over") from error
                if (smaller := self._shrink_plan(kind)) == self.plan:
                    raise _oom_error(f"in {kind}, even in the smallest pieces") from error
            # Only here has the traceback let go of the failed pass's tensors.
            release_unused(self._device)
            changes = asdict(smaller).items() - asdict(self.plan).items()
            shown = ", ".join(f"memory.{key} {str(v).lower()}" for key, v in sorted(changes))
            level = logging.WARNING if ranks.world.is_first else logging.ERROR  # others are quiet
            logger.log(level, f"Ran out of memory in {kind}. Trying again with {shown}.")
            self.plan = smaller

    @contextmanager
    def unsplittable(self, where: str) -> Iterator[None]:
        try:
            with self._enforcing():
                yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise _oom_error(where) from error
            raise

    @contextmanager
    def _enforcing(self) -> Iterator[None]:
        """Apply the memory limits and kernel choices, the same for a pass and its recomputation."""
        if self._settings is None:
            self._settings = self._set_allocators()
        ceiling = self._ceiling.held() if self._ceiling else nullcontext()
        with without_cudnn_attention(), without_int8_warnings(), ceiling:
            yield

    def _set_allocators(self) -> ExitStack:
        """Set the allocators' limits, and return a stack that undoes this."""
        undo = ExitStack()
        if self._ceiling:
            undo.callback(return_freed_memory)
        if self._share is not None:
            earlier = torch.cuda.get_per_process_memory_fraction(self._device)
            torch.cuda.set_per_process_memory_fraction(self._share, self._device)
            undo.callback(torch.cuda.set_per_process_memory_fraction, earlier, self._device)
        return undo

    def _shrink_plan(self, kind: Work) -> Plan:
        """Return the next smaller plan, taking the cheapest saving first."""
        plan, job = self.plan, self.job

        def halve(tokens: int, least: int) -> int:
            return tokens if min(tokens, whole) <= least else max(min(tokens, whole) // 2, least)

        whole = max(texts.rows * texts.extent.longest for texts in job.texts)
        one_row = 2 * min(texts.extent.shortest for texts in job.texts) - 1
        pieces = replace(plan, micro_batch_tokens=halve(plan.micro_batch_tokens, job.longest))
        if kind == "sampling":
            steps = [
                replace(plan, sampling_copy=False),
                replace(plan, sampling_tokens=halve(plan.sampling_tokens, job.longest)),
                pieces,
                replace(plan, cache_frozen=False),
                replace(plan, sampling_tokens=min(plan.sampling_tokens, one_row)),
            ]
        else:
            steps = [
                replace(pieces, head_tokens=halve(plan.head_tokens, LEAST_HEAD_TOKENS)),
                replace(plan, checkpointing=plan.checkpointing or kind == "the update"),
                replace(plan, micro_batch_tokens=min(plan.micro_batch_tokens, one_row)),
            ]
        return next((step for step in steps if step != plan), plan)


def _oom_error(where: str) -> UsageError:
    return UsageError(
        f"Ran out of memory {where}. Something else may be using it. Set memory.limit to what "
        "is really free; `onetrunk plan` then shows what fits."
    )
