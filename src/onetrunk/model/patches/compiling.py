"""`torch.compile` for the parts of a block that take states alone: feed-forward layers and norms.

They hold the elementwise work that is worth fusing, and see neither cache nor mask. A class is
compiled for all its instances and for all lengths, so it needs few versions. Beyond a
limit on those, it runs as it is.
"""

import inspect
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from transformers.pytorch_utils import Conv1D

from onetrunk.core.errors import is_out_of_memory
from onetrunk.model.network.classifier import probe_ids
from onetrunk.model.network.network import Root
from onetrunk.model.patches.reroute import Function, blocks_in, reroute

logger = logging.getLogger(__name__)

_SINGLE_KERNELS = (nn.Linear, Conv1D, nn.LayerNorm, nn.Embedding)
_PROBE_TOKENS = 7
_MOST_VERSIONS = 16  # of a class: torch's own limit, for decoding and for the update


class Compiler:
    def __init__(self, network: Root, tolerance: float, is_sharded: bool) -> None:
        self._parts = [part for block in blocks_in(network) for part in _find_candidates(block)]
        self.works = True
        if is_sharded:
            self._give_up("sharded weights change their shape between passes")
        elif not self._parts:
            self._give_up("the blocks have no part that suits it")
        else:
            self._check(network.model, tolerance)

    def in_use(self) -> AbstractContextManager[None]:
        """Use the compiled parts for one pass."""
        ran: dict[nn.Module, Function] = {}

        def route(part: nn.Module, plain: Function, *args: Any, **kwargs: Any) -> Any:
            if part in ran:  # a recomputation has to save the same tensors
                return ran[part](*args, **kwargs)
            ran[part] = partial(_run_compiled, part) if self.works else plain
            try:
                return ran[part](*args, **kwargs)
            except TorchDynamoException as error:
                self._give_up(str(error))
                ran[part] = plain
                return plain(*args, **kwargs)

        parts = self._parts if torch.is_grad_enabled() else filter(_runs_own_layers, self._parts)
        return reroute({part: partial(route, part) for part in parts if self.works})

    def _check(self, model: Any, tolerance: float) -> None:
        expected = _probe(model, nullcontext())
        try:
            found = _probe(model, self.in_use())
        except Exception as error:  # the backward pass is compiled late, and may fail in any way
            if is_out_of_memory(error):
                raise
            self._give_up(str(error))
        else:
            pairs = zip(found, expected, strict=True)
            if not all((ours - plain).norm() <= tolerance * plain.norm() for ours, plain in pairs):
                self._give_up("its output or its gradient is not that of the plain pass")

    def _give_up(self, reason: str) -> None:
        self.works = False
        logger.warning(f"speed.compile: the model runs uncompiled: {shorten(reason, 200)}")


def _runs_own_layers(part: nn.Module) -> bool:
    """Layers that run from a copy for sampling would be compiled anew for each block and step."""
    return not any("forward" in vars(layer) for layer in part.modules())


def _run_compiled(part: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # Inside DDP's forward pass it would be compiled in another way than in a recomputation.
    with torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=_MOST_VERSIONS):
        return _compile(type(part).forward)(part, *args, **kwargs)


@cache
def _compile(forward: Function) -> Function:
    # Without this option, the update would round less often than sampling did.
    return torch.compile(forward, dynamic=True, options={"emulate_precision_casts": True})


def _find_candidates(module: nn.Module) -> Iterator[nn.Module]:
    for part in module.children():
        arguments = list(inspect.signature(type(part).forward).parameters.values())[1:]
        if [argument.kind for argument in arguments] != [inspect.Parameter.POSITIONAL_OR_KEYWORD]:
            yield from _find_candidates(part)
        elif any(True for _ in part.parameters()) and not isinstance(part, _SINGLE_KERNELS):
            yield part


@torch.enable_grad()
def _probe(model: Any, routes: AbstractContextManager[None]) -> list[Tensor]:
    """Compute the logits, and the gradient of the lowest block that trains."""
    ids = torch.tensor([probe_ids(model, _PROBE_TOKENS)], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with routes:
        logits = model(**inputs).logits.float()
    trained = ([p for p in block.parameters() if p.requires_grad] for block in blocks_in(model))
    if not (weights := next(filter(None, trained), None)):
        return [logits.detach()]
    gradients = torch.autograd.grad(logits.logsumexp(-1).sum(), weights, materialize_grads=True)
    return [logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])]
