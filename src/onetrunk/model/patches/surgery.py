"""Running part of a model through its own forward pass, with the rest stood in for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from onetrunk.model.network.anatomy import Anatomy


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
    """The module at `path` does no work, and returns `answer()`."""
    original = model.get_submodule(path)
    model.set_submodule(path, _StandIn(original, answer))
    try:
        yield
    finally:
        model.set_submodule(path, original)


@contextmanager
def record_outputs(module: nn.Module) -> Iterator[list[Any]]:
    """Collects what a module returns."""
    outputs: list[Any] = []
    with module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        yield outputs


def hidden_in(output: Tensor | tuple[Any, ...]) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


@contextmanager
def skip_blocks(
    model: nn.Module, anatomy: Anatomy, skipped: range, hidden: Tensor
) -> Iterator[None]:
    """The skipped decoder blocks return `hidden`, the known output of the last of them."""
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
