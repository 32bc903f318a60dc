"""Gradient checkpointing, block by block. That of transformers needs training mode."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


def blocks_in(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, each once."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return list(dict.fromkeys(block for child in module.children() for block in blocks_in(child)))


def checkpointed(blocks: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """These blocks keep only their inputs, and run again in the backward pass."""
    # Nothing in a pass is random, so there is no generator to restore.
    route = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    return rerouted(dict.fromkeys(blocks, route))


@contextmanager
def rerouted(routes: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each module calls its route, with its own `forward` before the arguments."""
    own = {module: vars(module).get("forward") for module in routes}
    for module, route in routes.items():
        module.forward = partial(route, module.forward)
    try:
        yield
    finally:
        for module, forward in own.items():
            del module.forward
            if forward is not None:
                module.forward = forward
