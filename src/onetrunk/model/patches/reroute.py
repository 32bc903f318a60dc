"""Changing how some modules run for the length of a pass, and leaving them as they were."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

Function = Callable[..., Any]


def reroute(routes: Mapping[nn.Module, Function]) -> AbstractContextManager[None]:
    """Each module calls its route, with its own `forward` before the arguments."""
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


def only_at(parts: Iterable[nn.Module], places: Tensor, count: int) -> AbstractContextManager[None]:
    """These position-wise modules run at `places` of a batch's `count`, and give 0 elsewhere."""

    def has_positions(value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:-1].numel() == count

    def chosen(value: Any) -> Any:
        return value.flatten(0, -2).index_select(0, places)[None] if has_positions(value) else value

    def route(forward: Function, *args: Any, **kwargs: Any) -> Any:
        shape = next(filter(has_positions, (*args, *kwargs.values()))).shape[:-1]
        output = forward(*map(chosen, args), **{k: chosen(v) for k, v in kwargs.items()})
        states, *others = (output,) if isinstance(output, Tensor) else output
        whole = states.new_zeros(count, states.shape[-1]).index_put_((places,), states[0])
        return (whole.unflatten(0, shape), *others) if others else whole.unflatten(0, shape)

    return reroute(dict.fromkeys(parts, route))
