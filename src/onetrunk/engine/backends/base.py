"""Forward, backward and optimizer steps in one process. The other engines change the hooks."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from onetrunk.core.types import Metrics
from onetrunk.engine import ranks
from onetrunk.engine.backends.weights import WeightStore
from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.optimizer import (
    LossScale,
    build_optimizer,
    load_named_state,
    named_state,
    step_from_host,
)
from onetrunk.model.loading.weights import Held
from onetrunk.model.network.network import Pass, Result, Root
from onetrunk.model.patches.compiling import Compiler
from onetrunk.model.patches.output_layer import InPlaceSums
from onetrunk.model.patches.reroute import blocks_in, checkpoint_blocks


class Engine:
    def __init__(self, weight_store: WeightStore, config: OptimizerConfig, budget: Budget) -> None:
        assert isinstance(weight_store.network, Root)
        self.weight_store = weight_store
        self._network = network = weight_store.network
        self._config = config
        self._budget = budget
        is_fp16 = budget.job.model.numerics.precision == "fp16"
        self._scale = LossScale() if is_fp16 else None
        self._sums = InPlaceSums(network)
        self._blocks = blocks_in(network)
        self._parameters = list(network.optimized_parameters().values())
        self._is_last_pass = True
        self._pulse = ranks.world.pulse
        self._compiler = _build_compiler(network, budget)

    @property
    def fast_paths(self) -> dict[str, bool]:
        return {"compile": self._compiler.works} if self._compiler else {}

    @property
    def running(self) -> tuple[str, int]:
        """The engine and the number of processes, as the engine itself reports them."""
        return "none", 1

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self._network, self._config)

    def forward(self, work: Pass[Result]) -> Result:
        self._pulse.count_pass()
        if not torch.is_grad_enabled():
            return self._network(work)
        self._pulse.count_meeting()
        recomputed = self._blocks if self._budget.plan.checkpointing else ()
        with self._compiled(), checkpoint_blocks(recomputed):
            return self._training_forward(work)

    def decode(self, step: Pass[Result]) -> Result:
        """Run a step of decoding. It repeats so often that it is worth compiling."""
        self._pulse.count_pass()
        with self._compiled():
            return self._network(step)

    def _compiled(self) -> AbstractContextManager[None]:
        return self._compiler.in_use() if self._compiler else nullcontext()

    @torch.no_grad()
    def look_ahead(self, work: Pass[Result]) -> Result:
        """Run a pass without gradients in the middle of a batch. Every rank must make it."""
        self._pulse.count_meeting()
        return self._training_forward(work) if self._budget.plan.is_sharded else self._network(work)

    def backward(self, loss: Tensor) -> None:
        self._pulse.count_meeting()
        self._backward(self.scale_loss(loss))

    def scale_loss(self, loss: Tensor) -> Tensor:
        # Engines take the mean over the processes, and the loss is already divided for them all.
        factor = ranks.world.count * self._scale_value
        return loss if factor == 1 else loss * factor

    def next_pass(self, is_last: bool) -> None:
        """Announce a pass. The last one reduces the gradients, and all ranks must make as many."""
        self._is_last_pass = is_last

    def gather(self, accumulate: Callable[[], Metrics]) -> Metrics:
        """Accumulate a batch's gradient, starting over if memory runs out or fp16 overflows."""

        def start_over() -> Metrics:
            self.discard_gradient()
            return accumulate()

        scale = self._scale and replace(self._scale)
        with self._pulse.working():
            while True:
                logged = self._budget.attempt("the update", start_over)
                if self._scale is None or math.isfinite(self._gradient_norm()):
                    return logged
                if not (math.isfinite(logged["loss"]) and self._scale.back_off()):
                    self._scale = scale  # it was not at fault
                    return logged

    def step(self, lr: float) -> float:
        """Apply the gradient unless it is not finite, and return its norm before clipping."""
        with self._pulse.working(), self._budget.unsplittable("in the optimizer's step"):
            norm = self._gradient_norm() / self._scale_value
            if math.isfinite(norm):
                most = self._config.max_grad_norm or math.inf
                self._set_lr(lr)
                self._update_weights((most / norm if norm > most else 1.0) / self._scale_value)
                if self._scale is not None:
                    self._scale.count_good_step()
            self.discard_gradient()
        return norm

    def discard_gradient(self) -> None:
        self._optimizer.zero_grad()  # frees it, which leaves the room to sampling

    def state_dict(self) -> dict[str, Any]:
        scale = self._scale and asdict(self._scale)
        return {"optimizer": self._optimizer_state(), "loss_scale": scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load_optimizer_state(state["optimizer"])
        self._scale = state["loss_scale"] and LossScale(**state["loss_scale"])

    @property
    def _scale_value(self) -> float:
        return 1.0 if self._scale is None else self._scale.value

    def _set_lr(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)

    # The hooks.

    def _training_forward(self, work: Pass[Result]) -> Result:
        with self._sums.in_use():
            return self._network(work)

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self._parameters if p.grad is not None]

    def _gradient_norm(self) -> float:
        gradients = self._gradients()
        if not all(gradient.is_cpu for gradient in gradients):
            return torch.nn.utils.get_total_norm(gradients).item()
        # On a CPU, torch's norm takes twice as long, and is off by 0.3% at an embedding's size.
        parts = (part for gradient in gradients for part in gradient.flatten().split(2**20))
        return math.sqrt(sum(part.dot(part).item() for part in parts))

    def _update_weights(self, gradient_factor: float) -> None:
        if gradient_factor != 1:
            torch._foreach_mul_(self._gradients(), gradient_factor)
        if self._parks_optimizer:
            step_from_host(self._optimizer)
        else:
            self._optimizer.step()

    @property
    def _parks_optimizer(self) -> bool:
        return "optimizer" in self._budget.plan.offload

    def _optimizer_state(self) -> Mapping[str, Held]:
        return named_state(self._optimizer)

    def _load_optimizer_state(self, stored: Mapping[str, Tensor]) -> None:
        load_named_state(self._optimizer, stored, self._parks_optimizer)


def _build_compiler(network: Root, budget: Budget) -> Compiler | None:
    job = budget.job
    if not job.speed.compile:
        return None
    return Compiler(network, job.model.numerics.tolerance, budget.plan.is_sharded)
