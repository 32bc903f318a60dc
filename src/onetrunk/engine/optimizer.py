"""AdamW with its schedule, its fp16 loss scale, and its state on the device or the host."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.memory import offload
from onetrunk.model.network.network import Root

_STEPS_TO_GROW = 200

MOMENTS = ("exp_avg", "exp_avg_sq")
_TABLE_SIZE = 256


def lr_factor(config: OptimizerConfig, step: int, steps: int) -> float:
    """Return the schedule's factor for `step`, counted from 1. A decay reaches 0 after `steps`."""
    if step <= config.warmup_steps:
        return step / (config.warmup_steps + 1)
    if config.schedule in (None, "constant"):
        return 1.0
    done = min((step - 1 - config.warmup_steps) / max(steps - config.warmup_steps, 1), 1.0)
    return 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


@dataclass
class LossScale:
    """Unlike torch's scaler, this one lets a batch that overflowed be done again.

    An RL run has few optimizer steps, and each batch is used only a few times.
    """

    value: float = 2.0**14
    good_steps: int = 0

    def back_off(self) -> bool:
        """Lower the scale, or return False if it is too low to have caused the overflow."""
        if self.value <= 1:
            return False
        self.value, self.good_steps = max(self.value / 4, 1.0), 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps % _STEPS_TO_GROW == 0:
            self.value *= 2


def build_optimizer(network: Root, config: OptimizerConfig) -> torch.optim.Optimizer:
    groups, options = adamw_arguments(network, config, {p: p.shape for p in network.parameters()})
    if config.name == "adamw":
        return torch.optim.AdamW(groups, fused=True, **options)
    from bitsandbytes.optim.adamw import AdamW8bit

    return AdamW8bit(groups, **options)


def adamw_arguments(
    network: Root, config: OptimizerConfig, shapes: Mapping[nn.Parameter, torch.Size]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return AdamW's groups and options. `shapes` are given, since ZeRO-3 flattens weights."""
    named = network.optimized_parameters().items()
    in_head = set(network.head_parameters())
    head = [(name, p) for name, p in named if p in in_head]
    trunk = [(name, p) for name, p in named if p not in in_head]
    groups: list[dict[str, Any]] = [
        {"params": [(name, p) for name, p in trunk if len(shapes[p]) > 1]},
        {"params": [(name, p) for name, p in trunk if len(shapes[p]) <= 1], "weight_decay": 0.0},
        {"params": head, "weight_decay": 0.0, "lr_scale": config.value_head_lr_scale},
    ]
    options = {"betas": config.betas, "eps": config.eps, "weight_decay": config.weight_decay}
    return [group for group in groups if group["params"]], options


def named_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Return the state keyed by `weight/entry`, which does not depend on the weights' order."""
    return {
        f"{name}/{entry}": _as_own_tensor(value)
        for name, weight in named_weights(optimizer).items()
        for entry, value in sorted(optimizer.state.get(weight, {}).items())
    }


def load_named_state(
    optimizer: torch.optim.Optimizer, stored: Mapping[str, Tensor], parked: bool
) -> None:
    optimizer.step()  # without gradients: bitsandbytes moves all state to the GPU in its first
    weights = named_weights(optimizer)
    for key, value in stored.items():
        name, _, entry = key.rpartition("/")
        weight = weights[name]
        if value.dtype == torch.int64:  # a counter that was a Python number
            optimizer.state[weight][entry] = int(value)
            continue
        optimizer.state[weight][entry] = value.to(weight.device, copy=True)
        if parked:
            offload.park(_moments(optimizer, [weight]))


def named_weights(optimizer: torch.optim.Optimizer) -> dict[str, nn.Parameter]:
    return {
        name: weight
        for group in optimizer.param_groups
        for name, weight in zip(group["param_names"], group["params"], strict=True)
    }


def _as_own_tensor(value: Tensor | int) -> Tensor:
    """Copy small tensors, since safetensors refuses the tables that 8-bit states share."""
    tensor = torch.as_tensor(value)
    return tensor.clone() if tensor.numel() <= _TABLE_SIZE else tensor


def step_from_host(optimizer: torch.optim.Optimizer) -> None:
    """Step a few weights at a time, so that the device never holds the whole state."""
    weights = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if not weights:
        return
    gradients = {weight: weight.grad for weight in weights}
    optimizer.zero_grad()  # an optimizer leaves the weights without a gradient alone
    # Half of the room, since one piece arrives while another leaves.
    pieces = list(_group_weights(weights, _room([weight.numel() for weight in weights]) // 2))
    states = [_moments(optimizer, piece) for piece in pieces]
    sizes = [sum(tensor.nbytes for tensor in _moments(optimizer, [weight])) for weight in weights]

    def step(number: int) -> None:
        for weight in pieces[number]:
            weight.grad = gradients.pop(weight)
        optimizer.step()
        optimizer.zero_grad()
        known = set(states[number])  # the rest is new, and settles at the next step
        offload.park(
            tensor for tensor in _moments(optimizer, pieces[number]) if tensor not in known
        )

    link = offload.link_to(weights[0].device)
    link.settle([tensor for state in states for tensor in state])
    link.work_through(states, step, _room(sizes))


def _room(sizes: list[int]) -> int:
    """Return the room that the plan leaves on the device for a state of these sizes."""
    return sum(sizes) // offload.OPTIMIZER_PIECES + max(sizes)


def _group_weights(weights: list[nn.Parameter], most: int) -> Iterator[list[nn.Parameter]]:
    """Group weights into pieces of at most `most` elements. A larger weight goes alone."""
    piece: list[nn.Parameter] = []
    for weight in weights:
        if piece and sum(map(Tensor.numel, [*piece, weight])) > most:
            yield piece
            piece = []
        piece.append(weight)
    yield piece


def _moments(optimizer: torch.optim.Optimizer, weights: list[nn.Parameter]) -> list[Tensor]:
    """Return the weights' state tensors, without the tiny counters and shared tables."""
    return [
        value
        for weight in weights
        for value in optimizer.state[weight].values()
        if isinstance(value, Tensor) and value.ndim and value.shape == weight.shape
    ]
