"""Moving a reward model's scores so that they average 0, in its own weights."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from onetrunk.core.types import Ids, Text
from onetrunk.model.loading.weights import Held, load_weights_into

_RIDGE = 1e-8  # of the states' mean square
_ZERO_POINT = "zero_point.json"


def write_zero_point(folder: Path, texts: Sequence[Text]) -> None:
    """So that any checkpoint can be centred when it is exported, without the data."""
    (folder / _ZERO_POINT).write_text(json.dumps([text.ids for text in texts]))


def read_zero_point(folder: Path) -> list[Ids]:
    return json.loads((folder / _ZERO_POINT).read_text())


@torch.no_grad()
def centred_weights(
    output: nn.Linear, weights: Mapping[str, Held], score: Callable[[], Tensor]
) -> dict[str, Tensor]:
    """The output layer's weights under which `score()` averages 0."""
    own = {name: weight.detach() for name, weight in weights.items()}
    if "bias" in own:
        return {"bias": own["bias"] - score().mean()}
    # With the layer's input in place of its output, the model pools states as it would scores.
    with output.register_forward_hook(lambda _module, inputs, _scores: inputs[0]):
        states = score().cpu().double()
    weight = own["weight"].cpu().double()
    shift = (states @ weight[0]).mean() * _steadiest_direction(states)
    return {"weight": (weight - shift).to(own["weight"])}


def _steadiest_direction(states: Tensor) -> Tensor:
    """A stand-in for a bias: the combination of features that averages 1 and varies least."""
    second_moment = states.T @ states / len(states)
    ridge = _RIDGE * second_moment.trace() * torch.eye(len(second_moment))
    direction = torch.linalg.solve(second_moment + ridge, states.mean(0))
    return direction / (direction @ states.mean(0))


@contextmanager
def using(weights: Mapping[str, Held], values: dict[str, Tensor]) -> Iterator[None]:
    """The weights have these values for a while, so that training goes on from their own."""
    own = {name: weight.detach().clone() for name, weight in weights.items()}
    load_weights_into(weights, own | values)
    try:
        yield
    finally:
        load_weights_into(weights, own)
