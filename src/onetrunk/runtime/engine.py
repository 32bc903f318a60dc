"""Forward, backward and optimizer steps on one device."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from onetrunk.model.checkpointing import blocks_in, checkpointed
from onetrunk.model.root import Pass, Result, Root
from onetrunk.ops.precision import Numerics
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.config import OptimizerConfig
from onetrunk.runtime.loss_scale import LossScale
from onetrunk.runtime.optimizer import (
    build_optimizer,
    load_named_state,
    named_state,
    step_from_host,
)
from onetrunk.types import Metrics


class Engine:
    def __init__(
        self, network: Root, config: OptimizerConfig, numerics: Numerics, budget: Budget
    ) -> None:
        self._network = network
        self._config = config
        self._budget = budget
        self._scale = LossScale() if numerics.precision == "fp16" else None
        self._tables = _token_tables(network)
        self._blocks = blocks_in(network)
        self._parameters = [p for p in network.parameters() if p.requires_grad]

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self._network, self._config)

    def forward(self, work: Pass[Result]) -> Result:
        recomputes = self._budget.plan.checkpointing and torch.is_grad_enabled()
        # A lookup's gradient is then added row by row, not built at the table's size each pass.
        for table in self._tables:
            table.sparse = True
        try:
            with checkpointed(self._blocks if recomputes else ()):
                return self._network(work)
        finally:
            for table in self._tables:
                table.sparse = False

    def backward(self, loss: Tensor) -> None:
        (loss if self._scale is None else loss * self._scale.value).backward()

    def gather(self, accumulate: Callable[[], Metrics]) -> Metrics:
        """One batch's gradient. It starts over if memory runs out or the loss scale overflows."""

        def afresh() -> Metrics:
            self.discard_gradient()
            return accumulate()

        scale = self._scale and replace(self._scale)
        while True:
            logged = self._budget.attempt("the update", afresh)
            if self._scale is None or self._gradient_norm().isfinite():
                return logged
            if not (math.isfinite(logged["loss"]) and self._scale.back_off()):
                self._scale = scale  # it was not at fault
                return logged

    def step(self, lr: float) -> float:
        """Applies the gradient, unless it is not finite. Returns its norm before clipping."""
        with self._budget.unsplittable("in the optimizer's step"):
            scale = 1.0 if self._scale is None else self._scale.value
            norm = self._gradient_norm().item() / scale
            if math.isfinite(norm):
                most = self._config.max_grad_norm or math.inf
                self._apply(lr, (most / norm if norm > most else 1.0) / scale)
            self.discard_gradient()
        return norm

    def discard_gradient(self) -> None:
        self._optimizer.zero_grad()  # frees it, which leaves the room to sampling

    def state_dict(self) -> dict[str, Any]:
        scale = self._scale and asdict(self._scale)
        return {"optimizer": named_state(self._optimizer), "loss_scale": scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        parked = "optimizer" in self._budget.plan.offload
        load_named_state(self._optimizer, state["optimizer"], parked)
        self._scale = state["loss_scale"] and LossScale(**state["loss_scale"])

    def _gradients(self) -> list[Tensor]:
        for table in self._tables:
            if table.weight.grad is not None:
                table.weight.grad = table.weight.grad.to_dense()
        return [p.grad for p in self._parameters if p.grad is not None]

    def _gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self._gradients())

    def _apply(self, lr: float, gradient_factor: float) -> None:
        if gradient_factor != 1:
            torch._foreach_mul_(self._gradients(), gradient_factor)
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)
        if "optimizer" in self._budget.plan.offload:
            step_from_host(self._optimizer)
        else:
            self._optimizer.step()
        if self._scale is not None:
            self._scale.count_good_step()


def _token_tables(network: Root) -> list[nn.Embedding]:
    vocabulary = network.model.get_input_embeddings().weight.shape[0]
    return [
        module
        for module in network.modules()
        if isinstance(module, nn.Embedding)
        and module.num_embeddings == vocabulary
        and module.weight.requires_grad
    ]
