"""Gradient checkpointing, block by block. That of transformers needs training mode."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from onetrunk.model.patches.reroute import reroute, with_forwards


def blocks_in(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, each once."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return list(dict.fromkeys(block for child in module.children() for block in blocks_in(child)))


def checkpoint_blocks(blocks: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """These blocks keep only their inputs, and run again in the backward pass."""
    return reroute({block: partial(_checkpoint, block) for block in blocks})


def _checkpoint(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parts = [part for part in block.modules() if part is not block and "forward" in vars(part)]
    routed = {part: part.forward for part in parts}

    def run(*args: Any, **kwargs: Any) -> Any:
        with with_forwards(routed):  # by the backward pass, their routes have ended
            return forward(*args, **kwargs)

    # Nothing in a pass is random, so there is no generator to restore.
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
