"""DeepSpeed's ZeRO. Precision, loss scale and clipping stay as in one process.

DeepSpeed is not given the network, but holders that list the same weights. Its hooks then sit on
a holder for each block and not on every layer, and passes without gradients can go around them.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils as zero_utils
from torch import Tensor, nn

from onetrunk.engine import ranks
from onetrunk.engine.backends.base import Engine
from onetrunk.engine.backends.weights import (
    Shards,
    WeightStore,
    weights_outside,
    without_cached_casts,
)
from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.optimizer import MOMENTS, adamw_arguments
from onetrunk.model.loading.weights import Held, Scattered
from onetrunk.model.network.network import Pass, Result, Root
from onetrunk.model.patches.reroute import reroute


def use_group() -> None:
    """Hand the process group to DeepSpeed, which otherwise takes each process to be alone."""
    deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)


class Holder(nn.Module):
    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        super().__init__()
        for number, weight in enumerate(weights):
            self.register_parameter(str(number), weight)
        self.blocks = nn.ModuleList()

    def around(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        vars(self)["_work"] = work
        return self(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self).pop("_work")(*args, **kwargs)


class Partitioned(WeightStore):
    """Stages 1 and 2: the weights are whole, and the optimizer has a copy of its part of them."""

    def __init__(self, network: Root) -> None:
        super().__init__(network)
        self.root = Holder(weight for weight in network.parameters() if weight.requires_grad)
        self.holders: dict[nn.Module, Holder] = {}

    def held(self, weight: nn.Parameter) -> Held:
        def write(whole: Tensor) -> None:
            weight.data.copy_(whole)
            zero_utils.safe_set_full_fp32_param(weight, weight.data)

        if not weight.requires_grad:
            return weight
        return Scattered(weight.shape, weight.dtype, True, weight.detach, write)

    def write_moment(self, weight: nn.Parameter, entry: str, whole: Tensor) -> None:
        zero_utils.safe_set_full_optimizer_state(weight, whole, entry)

    def gradient_norm(self, engine: Any) -> float:
        return float(engine.optimizer.scaled_global_norm())


class ZeroShards(Shards):
    """Stage 3: the weights are sharded too."""

    def __init__(
        self,
        network: Root,
        deliver: Callable[[Iterable[nn.Parameter]], None],
        settings: dict[str, Any],
    ) -> None:
        super().__init__(network)
        self._whole_weights: set[nn.Parameter] = set()
        outside = dict.fromkeys(weights_outside(network, set(self.blocks)))
        in_root = dict.fromkeys(weights_outside(network, {*self.blocks, *self.snapshots}))
        self.root = Holder(in_root)
        self._snapshot_holders = {
            twin: Holder(w for w in twin.parameters() if w in outside and w not in in_root)
            for twin in self.snapshots
        }
        self.holders = {
            block: Holder(weight for weight in block.parameters() if weight not in outside)
            for block in self.blocks
        }
        for holder in (*self.holders.values(), *self._snapshot_holders.values(), self.root):
            deliver(holder.parameters())
            deepspeed.zero.Init(module=holder, config_dict_or_path=settings)
        self.root.blocks.extend(self.holders.values())

    def held(self, weight: Any) -> Held:
        def read() -> Tensor:
            with deepspeed.zero.GatheredParameters(weight):
                return weight.detach().clone()

        def write(whole: Tensor) -> None:
            with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
                weight.data.copy_(whole)
            if weight.requires_grad:  # an offloaded optimizer has a copy
                zero_utils.safe_set_local_fp32_param(weight, _local_shard(whole))

        return Scattered(weight.ds_shape, weight.dtype, weight.requires_grad, read, write)

    def write_moment(self, weight: nn.Parameter, entry: str, whole: Tensor) -> None:
        zero_utils.safe_set_local_optimizer_state(weight, _local_shard(whole), entry)

    def gradient_norm(self, engine: Any) -> float:
        trained = (weight for weight in self.root.parameters() if weight.requires_grad)
        norms = [zero_utils.safe_get_local_grad(weight).norm() for weight in trained]
        return math.hypot(*ranks.all_gather(torch.stack(norms).norm().item()))

    def _gathering_outside(self) -> AbstractContextManager[None]:
        return self._gathering(self.root)

    def _gathering_block(self, block: nn.Module) -> AbstractContextManager[None]:
        return self._gathering(self.holders[block])

    def _gathering_snapshot(self, twin: nn.Module) -> AbstractContextManager[None]:
        return self._gathering(self._snapshot_holders[twin])

    @contextmanager
    def _gathering(self, holder: Holder) -> Iterator[None]:
        """Gather a holder's weights, except those that a LoRA twin's block has gathered already."""
        weights = [w for w in holder.parameters(recurse=False) if w not in self._whole_weights]
        with ExitStack() as whole:
            for dtype in dict.fromkeys(weight.dtype for weight in weights):
                alike = [weight for weight in weights if weight.dtype == dtype]
                whole.enter_context(deepspeed.zero.GatheredParameters(alike))
            self._whole_weights.update(weights)
            whole.callback(self._whole_weights.difference_update, weights)
            yield


class ZeRO(Engine):
    weight_store: Partitioned | ZeroShards

    def __init__(
        self,
        weight_store: Partitioned | ZeroShards,
        config: OptimizerConfig,
        budget: Budget,
        settings: dict[str, Any],
    ) -> None:
        super().__init__(weight_store, config, budget)
        shapes = {weight: weight_store.held(weight).shape for weight in self._parameters}
        groups, options = adamw_arguments(self._network, config, shapes)
        self._optimizer = torch.optim.AdamW(groups, fused=True, **options)
        self._engine, *_ = deepspeed.initialize(
            model=weight_store.root, optimizer=self._optimizer, config=settings
        )
        self._has_gradient = False
        self._create_optimizer_state()

    @property
    def running(self) -> tuple[str, int]:
        return f"zero{int(self._engine.zero_optimization_stage())}", self._engine.dp_world_size

    def discard_gradient(self) -> None:
        if self._has_gradient:
            self._step(None)

    def _training_forward(self, work: Pass[Result]) -> Result:
        return self._run_in_engine(partial(self._network, work))

    def _run_in_engine(self, work: Callable[[], Result]) -> Result:
        self._engine.set_gradient_accumulation_boundary(self._is_last_pass)
        routes = {block: holder.around for block, holder in self.weight_store.holders.items()}
        vars(self.weight_store.root)["_work"] = work
        with reroute(routes), without_cached_casts():
            return self._engine()

    def _backward(self, loss: Tensor) -> None:
        self._engine.backward(loss)
        self._has_gradient = True

    def _gradient_norm(self) -> float:
        return self.weight_store.gradient_norm(self._engine)

    def _update_weights(self, gradient_factor: float) -> None:
        self._step(gradient_factor)

    def _step(self, gradient_factor: float | None) -> None:
        """Scale the gradient and step. None drops it, which DeepSpeed does only in a step."""
        optimizer = self._optimizer
        withheld: dict[Tensor, Tensor | None] = {}

        def before(*_: object) -> None:  # each of its flat parts
            for part in (part for group in optimizer.param_groups for part in group["params"]):
                if gradient_factor is None:
                    withheld[part], part.grad = part.grad, None
                elif gradient_factor != 1:
                    part.grad.mul_(gradient_factor)

        def after(*_: object) -> None:
            while withheld:
                part, gradient = withheld.popitem()
                part.grad = gradient

        with optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after):
            self._engine.step()
        self._has_gradient = False

    def _create_optimizer_state(self) -> None:
        """Take a step that changes nothing, in which DeepSpeed links weights to their state."""
        for group in self._optimizer.param_groups:  # and before it has come to the later groups
            for part in group["params"]:
                moments = {entry: torch.zeros_like(part) for entry in MOMENTS}
                self._optimizer.state[part] = {"step": part.new_zeros(()), **moments}
        weight = self._parameters[0]
        holders = [h for h in self.weight_store.holders.values() if weight in set(h.parameters())]
        touch = partial(holders[0].around, weight.sum) if holders else weight.sum
        with torch.enable_grad():
            self._backward(0 * self._run_in_engine(touch))
        self._set_lr(0)
        self._step(1)
        self._set_step_count(0)

    def _set_step_count(self, count: float) -> None:
        for state in self._optimizer.state.values():
            state["step"].fill_(count)

    def _trainable_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, p) for name, p in self._network.named_parameters() if p.requires_grad)

    def _optimizer_state(self) -> dict[str, Held]:
        step = next(iter(self._optimizer.state.values()))["step"]
        state: dict[str, Held] = {}
        for name, weight in self._trainable_weights():
            state[f"{name}/step"] = step.clone()
            for entry in MOMENTS:
                state[f"{name}/{entry}"] = self._moment(weight, entry)
        return state

    def _load_optimizer_state(self, stored: Mapping[str, Tensor]) -> None:
        for name, weight in self._trainable_weights():
            if f"{name}/step" in stored:
                self._set_step_count(stored[f"{name}/step"].item())
                for entry in MOMENTS:
                    self._moment(weight, entry).copy_(stored[f"{name}/{entry}"])

    def _moment(self, weight: nn.Parameter, entry: str) -> Scattered:
        read = partial(zero_utils.safe_get_full_optimizer_state, weight, entry)
        write = partial(self.weight_store.write_moment, weight, entry)
        return Scattered(self.weight_store.held(weight).shape, torch.float32, False, read, write)


def _local_shard(whole: Tensor) -> Tensor:
    flat, world = whole.flatten(), ranks.world
    return F.pad(flat, (0, -len(flat) % world.count)).view(world.count, -1)[world.rank]
