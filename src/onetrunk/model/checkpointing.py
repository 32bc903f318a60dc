"""Gradient checkpointing, block by block. That of transformers needs training mode."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def blocks_in(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, each once."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return list(dict.fromkeys(block for child in module.children() for block in blocks_in(child)))


@contextmanager
def checkpointed(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """These blocks keep only their inputs, and run again in the backward pass."""
    own = {block: vars(block).get("forward") for block in blocks}
    for block in own:
        # Nothing in a pass is random, so there is no generator to restore.
        block.forward = partial(
            checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
        )
    try:
        yield
    finally:
        for block, forward in own.items():
            del block.forward
            if forward is not None:
                block.forward = forward
