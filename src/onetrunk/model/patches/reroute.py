"""Changing how some modules run for the length of a pass: skipped, trimmed or checkpointed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onetrunk.model.network.anatomy import Anatomy

Function = Callable[..., Any]


def reroute(routes: Mapping[nn.Module, Function]) -> AbstractContextManager[None]:
    """Temporarily replace each module's forward by `route(forward, *args, **kwargs)`."""
    return with_forwards({part: partial(route, part.forward) for part, route in routes.items()})


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Function]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, earlier in own.items():
            del module.forward
            if earlier is not None:
                module.forward = earlier


def run_at(parts: Iterable[nn.Module], places: Tensor, count: int) -> AbstractContextManager[None]:
    """Run position-wise modules only at `places` of `count` positions, and give 0 elsewhere."""

    def has_positions(value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:-1].numel() == count

    def select(value: Any) -> Any:
        return value.flatten(0, -2).index_select(0, places)[None] if has_positions(value) else value

    def route(forward: Function, *args: Any, **kwargs: Any) -> Any:
        shape = next(filter(has_positions, (*args, *kwargs.values()))).shape[:-1]
        output = forward(*map(select, args), **{k: select(v) for k, v in kwargs.items()})
        states, *others = (output,) if isinstance(output, Tensor) else output
        whole = states.new_zeros(count, states.shape[-1]).index_put_((places,), states[0])
        return (whole.unflatten(0, shape), *others) if others else whole.unflatten(0, shape)

    return reroute(dict.fromkeys(parts, route))


class _StandIn(nn.Module):
    def __init__(self, original: nn.Module, answer: Callable[[], Any]) -> None:
        super().__init__()
        # Not as a child: the original's weights must not appear to have moved.
        self.__dict__.update(_original=original, _answer=answer)

    def forward(self, *_args: Any, **_kwargs: Any) -> Any:
        return self._answer()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


@contextmanager
def stub_module(model: nn.Module, path: str, answer: Callable[[], Any]) -> Iterator[None]:
    """Temporarily replace the module at `path` by one that returns `answer()`."""
    original = model.get_submodule(path)
    model.set_submodule(path, _StandIn(original, answer))
    try:
        yield
    finally:
        model.set_submodule(path, original)


@contextmanager
def record_outputs(module: nn.Module) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    with module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        yield outputs


def hidden_in(output: Tensor | tuple[Any, ...]) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


@contextmanager
def skip_blocks(
    model: nn.Module, anatomy: Anatomy, skipped: range, hidden: Tensor
) -> Iterator[None]:
    """Skip these decoder blocks, and use `hidden` as the output of the last of them."""
    with ExitStack() as changes:
        before: list[Any] = [(hidden, None)]
        if skipped.start > 0:
            # What a block hands on beside its states (T5's position bias) is passed through.
            block = model.get_submodule(f"{anatomy.blocks}.{skipped.start - 1}")
            before = changes.enter_context(record_outputs(block))

        def answer() -> Any:
            return (hidden, *before[0][1:]) if anatomy.blocks_return_tuples else hidden

        for index in skipped:
            changes.enter_context(stub_module(model, f"{anatomy.blocks}.{index}", answer))
        yield


def blocks_in(module: nn.Module) -> list[nn.Module]:
    """List the members of the outermost module lists, each once."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return list(dict.fromkeys(block for child in module.children() for block in blocks_in(child)))


def checkpoint_blocks(blocks: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Apply activation checkpointing to these blocks."""
    return reroute({block: partial(_checkpoint, block) for block in blocks})


def _checkpoint(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parts = [part for part in block.modules() if part is not block and "forward" in vars(part)]
    routed = {part: part.forward for part in parts}

    def run(*args: Any, **kwargs: Any) -> Any:
        with with_forwards(routed):  # by the backward pass, their routes have ended
            return forward(*args, **kwargs)

    # Nothing in a pass is random, so there is no generator to restore.
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
