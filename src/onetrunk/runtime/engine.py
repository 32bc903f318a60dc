"""Forward, backward and optimizer steps on one device."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from onetrunk.model.root import Pass, Result, Root
from onetrunk.runtime.config import OptimizerConfig


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class Engine:
    def __init__(self, network: Root, config: OptimizerConfig) -> None:
        self._network = network
        self._max_grad_norm = config.max_grad_norm
        self._tables = _token_tables(network)
        named = [(name, p) for name, p in network.named_parameters() if p.requires_grad]
        self._parameters = [parameter for _, parameter in named]
        in_head = set(network.head_parameters())
        head = [(name, p) for name, p in named if p in in_head]
        trunk = [(name, p) for name, p in named if p not in in_head]
        groups: list[dict[str, Any]] = [
            {"params": [(name, p) for name, p in trunk if p.ndim > 1]},
            {"params": [(name, p) for name, p in trunk if p.ndim <= 1], "weight_decay": 0.0},
            {"params": head, "weight_decay": 0.0, "lr_scale": config.value_head_lr_scale},
        ]
        self._optimizer = torch.optim.AdamW(
            [group for group in groups if group["params"]],
            betas=config.betas,
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def forward(self, work: Pass[Result]) -> Result:
        # A lookup's gradient is then added row by row, not built at the table's size each pass.
        for table in self._tables:
            table.sparse = True
        try:
            return self._network(work)
        finally:
            for table in self._tables:
                table.sparse = False

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, lr: float) -> float:
        """Applies the gradient, unless it is not finite. Returns its norm before clipping."""
        for table in self._tables:
            if table.weight.grad is not None:
                table.weight.grad = table.weight.grad.to_dense()
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        total = torch.nn.utils.get_total_norm(gradients)
        norm = total.item()
        if math.isfinite(norm):
            if self._max_grad_norm is not None and norm > self._max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(self._parameters, self._max_grad_norm, total)
            for group in self._optimizer.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1.0)
            self._optimizer.step()
        self.discard_gradient()
        return norm

    def discard_gradient(self) -> None:
        self._optimizer.zero_grad()  # frees it, which leaves the room to sampling

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state_dict(dict(state))


def _token_tables(network: Root) -> list[nn.Embedding]:
    vocabulary = network.model.get_input_embeddings().weight.shape[0]
    return [
        module
        for module in network.modules()
        if isinstance(module, nn.Embedding)
        and module.num_embeddings == vocabulary
        and module.weight.requires_grad
    ]
