"""Prompt states that are computed once and shared by all responses to the prompt.

For a causal model that is every layer's keys and values or its recurrent state, and for an
encoder-decoder the encoder's states. They stay differentiable, and using them changes nothing, so
blocks can be checkpointed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer

from onetrunk.core.ops.batching import Pack, continuation_mask
from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import FrozenStates, Ids

Picker = Callable[[Tensor], Tensor]


class Prefixes:
    def __init__(
        self, prompts: Sequence[Ids], states: dict[Any, Tensor], last: Tensor | None = None
    ) -> None:
        self._places = {tuple(prompt): at for at, prompt in enumerate(prompts)}
        self.states = states  # each has a row for each prompt, or one for a pack of them
        self.pack: Pack | None = None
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

    def find_in_pack(self, prompt: Ids) -> range:
        assert self.pack is not None
        start = self.pack.starts[self._places[tuple(prompt)]]
        return range(start, start + prefix_length(prompt))

    def drop_last(self) -> None:
        """Let backward skip most of the last block, unless no other state needs a gradient."""
        if any(state.requires_grad for state in self.states.values()):
            self.last = None

    def detached(self, has_graph: bool) -> Self:
        """Return a copy whose states are leaves, in which the responses' gradients add up."""
        leaves = copy(self)
        leaves.states = {
            key: state.detach().requires_grad_(state.requires_grad or not has_graph)
            for key, state in self.states.items()
        }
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
    found, cache = _start_recording(layers, recurrent=False)
    last = run([prompt[:width] + [0] * (width - len(prompt)) for prompt in prompts], cache)
    # Each prompt is moved so that it ends where its rows begin.
    ends = on_device(lengths, last.device)[:, None]
    places = ((torch.arange(width, device=last.device) + ends) % width)[:, None, :, None]
    for key, state in found.items():
        found[key] = state.gather(2, places.expand_as(state))
    return Prefixes(prompts, found, last)


def record_as_read(
    prompts: list[Ids], layers: int, pack: Pack | None, run: Callable[[Cache], Tensor]
) -> Prefixes:
    """Record the states of a pack of prompts, or else of left-padded ones in a recurrent model."""
    found, cache = _start_recording(layers, recurrent=pack is None)
    last = run(cache)
    for key, state in found.items():  # a view would keep all that its projection has made
        found[key] = state.transpose(1, 2).contiguous().transpose(1, 2) if pack else state.clone()
    prefixes = Prefixes(prompts, found, last)
    prefixes.pack = pack
    return prefixes


def _start_recording(layers: int, recurrent: bool) -> tuple[dict[Any, Tensor], Cache]:
    found: dict[Any, Tensor] = {}
    kind = _RecordingRecurrent if recurrent else _Recording
    return found, Cache(layers=[kind(found, layer) for layer in range(layers)])


def build_continuation(
    prefixes: Prefixes, prompts: Sequence[Ids], lengths: Sequence[int], layers: int
) -> tuple[Cache, Tensor, Tensor]:
    """Build the cache, mask and positions for rows of these lengths after these prompts."""
    pick, before = prefixes.make_picker(prompts), list(map(prefix_length, prompts))
    width = max(before)
    mask = continuation_mask(before, lengths, prefixes.device)
    is_recurrent = any(len(key) > 2 for key in prefixes.states)
    kind = _ContinuingRecurrent if is_recurrent else _Continuing
    cache = Cache(layers=[kind(prefixes.states, n, pick, width) for n in range(layers)])
    return cache, mask, (mask.cumsum(-1) - 1)[:, width:]


def continue_pack(
    prefixes: Prefixes, prompts: Sequence[Ids], lengths: Sequence[int], layers: int
) -> tuple[Cache, Pack]:
    """Build the cache and the pack for rows of these lengths after a pack of prompts."""
    assert prefixes.pack is not None
    known = prefixes.pack.tokens
    cache = Cache(layers=[_Continuing(prefixes.states, n, None, known) for n in range(layers)])
    return cache, Pack(lengths, prefixes.device, list(map(prefixes.find_in_pack, prompts)), known)


class _Recording(DynamicLayer):
    """Records keys and values but stays empty, so that a recomputed block does the same."""

    def __init__(self, found: dict[Any, Tensor], layer: int) -> None:
        super().__init__()
        self._found = found
        self._layer = layer
        self._recorded: set[Any] = set()

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._record(key_states, "keys")
        self._record(value_states, "values")
        return key_states, value_states

    def _record(self, state: Tensor, *name: Any) -> None:
        if name not in self._recorded:
            self._found[self._layer, *name] = state
            self._recorded.add(name)


class _RecordingRecurrent(_Recording, LinearAttentionLayer):  # type: ignore[misc]
    """Also records a convolution's last inputs, and the state at the end of a recurrence."""

    def __init__(self, found: dict[Any, Tensor], layer: int) -> None:
        super().__init__(found, layer)
        LinearAttentionLayer.__init__(self)

    def update_conv_state(
        self,
        conv_states: Tensor,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
        **_kwargs: Any,
    ) -> Tensor:
        more = (conv_kernel_size or conv_states.shape[-1]) - conv_states.shape[-1]
        self._record(F.pad(conv_states, (more, 0)), "conv", state_idx)  # a negative pad cuts
        return conv_states

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Any:
        self._record(recurrent_states, "recurrent", state_idx)
        return recurrent_states


class _Continuing(DynamicLayer):
    """Puts each row's prompt before its keys and values, or without a picker a pack of prompts."""

    def __init__(
        self, states: Mapping[Any, Tensor], layer: int, pick: Picker | None, width: int
    ) -> None:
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
        return self._prepend(key_states, "keys"), self._prepend(value_states, "values")

    def _prepend(self, new: Tensor, name: str) -> Tensor:
        known = self._states[self._layer, name]
        if not new.requires_grad:  # the same weights made both, so this layer is frozen
            known = known.detach()
        if self._pick is None:  # token by token in memory, as attention will regroup them
            return torch.cat([known.transpose(1, 2), new.transpose(1, 2)], 1).transpose(1, 2)
        return torch.cat([self._pick(known[:, :, known.shape[2] - self._width :]), new], 2)


class _ContinuingRecurrent(_Continuing, LinearAttentionLayer):  # type: ignore[misc]
    """Also starts a convolution and a recurrence from each row's prompt, and keeps no new state."""

    def __init__(self, states: Mapping[Any, Tensor], layer: int, pick: Picker, width: int) -> None:
        super().__init__(states, layer, pick, width)
        LinearAttentionLayer.__init__(self)
        self.has_previous_state[0] = True
        for name, held in (("conv", self.conv_states), ("recurrent", self.recurrent_states)):
            if (known := states.get((layer, name, 0))) is not None:
                held[0] = pick(known).contiguous()

    def update_conv_state(self, conv_states: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        known: Any = self.conv_states[0]
        return torch.cat([known, conv_states], -1)

    def update_recurrent_state(self, recurrent_states: Any, *_args: Any, **_kwargs: Any) -> Any:
        return recurrent_states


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
