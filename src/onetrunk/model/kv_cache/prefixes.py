"""Prompt states that are computed once and shared by all responses to the prompt.

For a causal model that is every layer's keys and values, and for an encoder-decoder the encoder's
states. They stay differentiable, and using them changes nothing, so blocks can be checkpointed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from onetrunk.core.ops.batching import continuation_mask
from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import FrozenStates, Ids

Picker = Callable[[Tensor], Tensor]


class Prefixes:
    def __init__(
        self, prompts: Sequence[Ids], states: dict[Any, Tensor], last: Tensor | None = None
    ) -> None:
        self._places = {tuple(prompt): at for at, prompt in enumerate(prompts)}
        self.states = states  # each has a row for each prompt
        # No row reads the last block's output, but sharding engines hook their backward pass on it.
        self.last = last

    @property
    def device(self) -> torch.device:
        return next(iter(self.states.values())).device

    def make_picker(self, prompts: Sequence[Ids]) -> Picker:
        """Return a function that selects these prompts' rows from a tensor of states."""
        places = [self._places[tuple(prompt)] for prompt in prompts]
        if len(set(places)) == 1:  # a view, whose gradient is a plain sum
            return lambda known: known[places[0]].expand(len(places), *known.shape[1:])
        rows = on_device(places, self.device)
        return lambda known: known.index_select(0, rows)

    def drop_last(self) -> None:
        """Let backward skip most of the last block, unless no other state needs a gradient."""
        if any(state.requires_grad for state in self.states.values()):
            self.last = None

    def detached(self) -> Self:
        """Return a copy whose states are leaves, in which the responses' gradients add up."""
        leaves = copy(self)
        leaves.states = {key: state.detach().requires_grad_() for key, state in self.states.items()}
        leaves.last = None
        return leaves


class PromptReader(Protocol):
    prefixes: Prefixes | None  # while these are set, its passes go on from them

    @property
    def learns_from_prompts(self) -> bool: ...

    def read_prompts(self, prompts: list[Ids], frozen: list[FrozenStates]) -> Prefixes: ...


@contextmanager
def use_prefixes(readers: Sequence[PromptReader], read: Sequence[Prefixes]) -> Iterator[None]:
    for reader, prefixes in zip(readers, read, strict=True):
        reader.prefixes = prefixes
    try:
        yield
    finally:
        for reader in readers:
            reader.prefixes = None


def prefix_length(prompt: Ids) -> int:
    """Count the shared tokens: all but the last, whose state predicts the response."""
    return max(len(prompt) - 1, 0)


def record_prefixes(
    prompts: list[Ids], layers: int, run: Callable[[list[Ids], Cache], Tensor]
) -> Prefixes:
    """Record the prompts' keys and values. `run` gets right-padded rows, and needs no mask."""
    lengths = list(map(prefix_length, prompts))
    width = max(*lengths, 1)
    found: dict[Any, Tensor] = {}
    cache = Cache(layers=[_Recording(found, layer) for layer in range(layers)])
    last = run([prompt[:width] + [0] * (width - len(prompt)) for prompt in prompts], cache)
    shifts = [width - length for length in lengths]
    states = {}
    for key in list(found):  # each prompt then ends where its rows begin
        rows = zip(found.pop(key), shifts, strict=True)
        states[key] = torch.stack([row.roll(shift, -2) for row, shift in rows])
    return Prefixes(prompts, states, last)


def build_continuation(
    prefixes: Prefixes, prompts: Sequence[Ids], lengths: Sequence[int], layers: int
) -> tuple[Cache, Tensor, Tensor]:
    """Build the cache, mask and positions for rows of these lengths after these prompts."""
    pick, before = prefixes.make_picker(prompts), list(map(prefix_length, prompts))
    width = max(before)
    mask = continuation_mask(before, lengths, prefixes.device)
    cache = Cache(layers=[_Continuing(prefixes.states, n, pick, width) for n in range(layers)])
    return cache, mask, (mask.cumsum(-1) - 1)[:, width:]


class _Recording(DynamicLayer):
    """Records keys and values but stays empty, so that a recomputed block does the same."""

    def __init__(self, found: dict[Any, Tensor], layer: int) -> None:
        super().__init__()
        self._found = found
        self._layer = layer
        self._has_run = False

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self._has_run:
            self._found.update({(self._layer, 0): key_states, (self._layer, 1): value_states})
            self._has_run = True
        return key_states, value_states


class _Continuing(DynamicLayer):
    def __init__(self, states: Mapping[Any, Tensor], layer: int, pick: Picker, width: int) -> None:
        super().__init__()
        self._states = states
        self._layer = layer
        self._pick = pick
        self._width = width

    def get_seq_length(self) -> int:
        return self._width

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._prepend_prefix(key_states, 0), self._prepend_prefix(value_states, 1)

    def _prepend_prefix(self, new: Tensor, part: int) -> Tensor:
        known = self._states[self._layer, part]
        if not new.requires_grad:  # the same weights made both, so this layer is frozen
            known = known.detach()
        return torch.cat([self._pick(known[:, :, known.shape[2] - self._width :]), new], 2)


class PromptPass:
    """Runs the shared prompts, before their responses."""

    def __init__(
        self, readers: Sequence[PromptReader], prompts: list[Ids], frozen: list[FrozenStates]
    ) -> None:
        self.readers = readers
        self._prompts = prompts
        self._frozen = frozen

    def run(self, network: Any) -> list[Prefixes]:
        return [reader.read_prompts(self._prompts, self._frozen) for reader in self.readers]


class PromptBackwardPass:
    """Builds a loss that backpropagates the gradients at `leaves` through the prompts."""

    def __init__(self, read: Sequence[Prefixes] | PromptPass, leaves: list[Prefixes]) -> None:
        self._read = read
        self._leaves = leaves

    def run(self, network: Any) -> Tensor:
        read = self._read.run(network) if isinstance(self._read, PromptPass) else self._read
        states, gradients = [], []
        for prefixes, leaves in zip(read, self._leaves, strict=True):
            for key, state in prefixes.states.items():
                if state.requires_grad and (gradient := leaves.states[key].grad) is not None:
                    states.append(state)
                    gradients.append(gradient)
            if prefixes.last is not None:
                states.append(prefixes.last)
                gradients.append(torch.zeros_like(prefixes.last))
        return _WithGradients.apply(gradients, *states)


class _WithGradients(torch.autograd.Function):
    """Injects the given gradients. They are scaled already, so the incoming one is unused."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *states: Tensor) -> Tensor:
        ctx.gradients = gradients
        return states[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _own: Tensor) -> tuple[Tensor | None, ...]:
        return None, *vars(ctx).pop("gradients")
