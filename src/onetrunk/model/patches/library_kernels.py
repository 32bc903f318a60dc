"""The kernels that libraries choose by device: off, or checked at load, gradients included.

A GPU gets fused attention, grouped experts, and whatever `fla` and its like have installed. The
hub's kernels are always off: they need a network, and those for inference have no backward pass.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedConfig

from onetrunk.core.errors import UsageError, try_or_none
from onetrunk.core.ops.precision import Numerics
from onetrunk.model.fast_paths.block_probe import BlockProbe
from onetrunk.model.patches.libraries import without_cudnn_attention, without_package_kernels
from onetrunk.model.patches.reroute import blocks_in
from onetrunk.model.patches.undo import patch

logger = logging.getLogger(__name__)

_PACKAGES = ("fla", "causal_conv1d", "mamba_ssm")  # transformers prefers these if it finds them
_IN_TORCH = (None, "eager", "sdpa")


class _Kernel(NamedTuple):
    name: str
    switch: Callable[[bool], None]


@contextmanager
def checking_kernels(model: Any, numerics: Numerics) -> Iterator[None]:
    """Run the model in plain torch while it is prepared, then switch on the kernels that pass."""
    _reset_hub_kernels(model)
    kernels = [*_find_attention(model, numerics), *_find_experts(model), *_find_packages(model)]
    for kernel in kernels:
        kernel.switch(False)
    try:
        yield
    finally:
        for kernel in kernels:
            kernel.switch(True)
    if numerics.final_device.type == "cuda":
        with without_cudnn_attention():
            _switch_off_inexact(model, kernels, numerics)


def _switch_off_inexact(model: Any, kernels: list[_Kernel], numerics: Numerics) -> None:
    for kernel in kernels:
        kernel.switch(False)
    with sdpa_kernel(SDPBackend.MATH):
        probe = try_or_none(partial(BlockProbe, model, numerics), "The check of kernels")
    if probe is None:
        off = "".join(f" It runs without {kernel.name}." for kernel in kernels)
        logger.warning(f"The kernels of {type(model).__name__} cannot be checked.{off}")
        return
    if not _passes(probe, "torch's fused attention", model):
        for config in _configs(model):
            patch(config, "_attn_implementation_internal", "eager")
    for kernel in kernels:
        kernel.switch(True)
        kernel.switch(_passes(probe, kernel.name, model))


def _passes(probe: BlockProbe, kernel: str, model: Any) -> bool:
    faults = try_or_none(probe.find_faults, kernel)
    if faults != []:
        fault = faults[0] if faults else "it does not run in this precision or on this device"
        logger.warning(
            f"{type(model).__name__} runs without {kernel}, which is slower and may take more "
            f"memory than was planned: {fault}."
        )
    return faults == []


def _reset_hub_kernels(model: Any) -> None:
    """Remove hub kernels from a model that the user has loaded."""
    if not getattr(model, "use_kernels", False):
        return
    if not hasattr(model, "reset_kernels"):
        raise UsageError(
            "model.name: this model runs kernels from the hub, whose gradients may be wrong. "
            "Load it with use_kernels=False."
        )
    model.reset_kernels()


def _find_attention(model: Any, numerics: Numerics) -> Iterator[_Kernel]:
    """Yield the attention kernel that `load_kwargs` asks for, such as flash attention."""
    if (asked := model.config._attn_implementation) in _IN_TORCH:
        return
    if any("FlashAttention" in type(module).__name__ for module in model.modules()):
        raise UsageError(
            f"model.load_kwargs: {type(model).__name__} builds {asked} into its layers, so that "
            "cannot be checked against plain attention. Remove attn_implementation."
        )
    caps_scores = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    plain = "sdpa" if model._supports_sdpa and not caps_scores else "eager"
    kernel = _Kernel(asked, partial(_choose, model, "_attn_implementation", plain, asked))
    if numerics.final_device == numerics.device:
        yield kernel
    else:
        kernel.switch(False)
        logger.warning(
            f"model.load_kwargs: a sharded model is checked on the host, where {asked} does not "
            f"run, so its attention is {plain}."
        )


def _find_experts(model: Any) -> Iterator[_Kernel]:
    asked = model.config.get_text_config()._experts_implementation
    if asked not in _IN_TORCH:
        switch = partial(_choose, model, "_experts_implementation", "eager", asked)
        yield _Kernel("grouped experts", switch)


def _choose(model: Any, setting: str, plain: str, asked: str, is_on: bool) -> None:
    old, new = (plain, asked) if is_on else (asked, plain)
    for config in _configs(model):
        if getattr(config, setting) == old:
            patch(config, f"{setting}_internal", new)  # the public name sets its parts' too


def _configs(model: Any) -> list[Any]:
    found = (getattr(module, "config", None) for module in model.modules())
    return [config for config in found if isinstance(config, PreTrainedConfig)]


def _find_packages(model: Any) -> Iterator[_Kernel]:
    if not (found := [name for name in _PACKAGES if name in sys.modules]):
        return

    def switch(is_on: bool) -> None:
        for block in blocks_in(model):
            patch(block, "uses_packages", is_on)
            patch(block, "forward", MethodType(_run_block, block))

    yield _Kernel(" and ".join(found), switch)


def _run_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a block, keeping CPU tensors from package kernels (transformers < 5.25 does not)."""
    states = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    route: AbstractContextManager[None] = nullcontext()
    if not (block.uses_packages and states.is_cuda):
        route = without_package_kernels()
    with route:
        return type(block).forward(block, *args, **kwargs)
