"""The forward passes of the network: decoding, log-probs, values and Q values."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from onetrunk.core.ops.batching import coordinates
from onetrunk.core.ops.logprobs import apply_temperature, token_kl, token_logprobs
from onetrunk.core.ops.transfer import on_device, send
from onetrunk.core.types import ActionValues, Logits, Outputs, PerToken, Sequences, SetCodec
from onetrunk.model.kv_cache.decoding import Decoding
from onetrunk.model.network.language_model import LanguageModel
from onetrunk.model.network.network import Network

Results = tuple[Tensor | None, ...]
Head = Callable[[Tensor, slice], Results]  # of some rows of the states, and which those are
Way = Callable[[Head, Tensor, slice], Results]
Objective = Callable[[Outputs], Tensor]  # the number that the real backward pass will start from
Restrict = Callable[[Logits, Logits | None, Tensor], Logits]


class Prediction(NamedTuple):
    logits: Logits
    values: Tensor | None  # a shared critic's
    mask_logits: Logits | None = None


class PrefillPass:
    """Reads the prompts of the rows that can get a slot."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding

    def run(self, network: Network) -> None:
        self._decoding.admit()


class DecodePass:
    """One step of decoding: the policy, guided by any Q heads, and any mask policy beside it."""

    def __init__(self, decoding: Decoding, guidance: float) -> None:
        self._decoding = decoding
        self._guidance = guidance

    def run(self, network: Network) -> Prediction:
        policy, states = network.policy, self._decoding.next_states()
        logits = list(map(LanguageModel.logits, self._decoding.models, states))
        if network.q_heads is not None and self._guidance:
            advantages = network.q_heads.advantages(policy.hidden(states[0]))
            logits[0] = advantages.mul_(self._guidance).add_(logits[0])
        return Prediction(logits[0], network.shared_values(states[0]), *logits[1:])


class CriticPass:
    """A separate critic's values."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences

    def run(self, network: Network) -> PerToken:
        assert network.critic is not None and network.value_head is not None
        states = network.critic.response_states(self._sequences)
        return _align(network.value_head(network.critic.hidden(states)), self._sequences)


class StatesPass:
    """The hidden states that predict each given response's tokens, on the host."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences

    def run(self, network: Network) -> list[Tensor]:
        states = network.policy.response_states(self._sequences).cpu()
        # A view would bring the whole tensor along to other processes.
        return [own.clone() for own in states.split(list(map(len, self._sequences.slots)))]


class LogProbPass:
    """Log-probs of given responses: the policy's over the allowed set, or the reference's over all.

    The head sees `head_tokens` response positions at a time. With an `objective` that is a sum
    over tokens, a head that trains gets each chunk's gradient at once.
    """

    def __init__(
        self,
        sequences: Sequences,
        temperature: float,
        head_tokens: int,
        *,
        reference: bool = False,
        entropy: bool = False,
        values: bool = False,
        unrestricted: bool = False,
        is_unsharded: bool = False,
        objective: Objective | None = None,
    ) -> None:
        self._sequences = sequences
        self._temperature = temperature
        self._head_tokens = head_tokens
        self._reference = reference
        self._entropy = entropy
        self._values = values
        self._unrestricted = unrestricted
        self._is_unsharded = is_unsharded
        self._objective = objective

    def run(self, network: Network) -> Outputs:
        sequences = self._sequences
        model = network.reference if self._reference else network.policy
        assert model is not None
        states = model.response_states(sequences)
        values = None
        if self._values:
            shared = network.shared_values(states)
            values = (
                CriticPass(sequences).run(network) if shared is None else _align(shared, sequences)
            )

        tokens, sets = _tokens(sequences), None if self._reference else sequences.allowed
        places = _slots(sequences)
        has_two_logprobs = self._unrestricted and sets is not None
        teaching = None if self._reference else sequences.teaching
        taught = send(torch.cat(teaching.states), states.device) if teaching else states

        def head(own: Tensor, rows: slice) -> Results:
            logits = apply_temperature(model.logits(own), self._temperature)
            allowed = sets and sets.unpack(places[0][rows], places[1][rows], logits.shape[1])
            logprobs, entropy = token_logprobs(logits, tokens[rows], allowed, self._entropy)
            unrestricted = kl = None
            if has_two_logprobs:
                unrestricted, _ = token_logprobs(logits, tokens[rows], None, False)
            if teaching:
                kl = token_kl(
                    logits, apply_temperature(teaching.head(taught[rows]), self._temperature)
                )
            return logprobs, entropy, unrestricted, kl

        def to_outputs(results: Results, rows: slice, values: Tensor | None) -> Outputs:
            own = places[0][rows], places[1][rows]
            logprobs, entropy, unrestricted, kl = _align_all(results, sequences, own)
            if self._unrestricted and not has_two_logprobs:
                unrestricted = logprobs
            return Outputs(logprobs, entropy, values, unrestricted, kl)

        def loss_of(results: Results, rows: slice) -> Tensor:
            assert self._objective is not None
            fixed = None if values is None else values.detach()
            return self._objective(to_outputs(results, rows, fixed))

        way: Way = recompute
        # Sharding engines would take a backward pass through the head for the real one.
        if self._is_unsharded and states.requires_grad and len(states) > self._head_tokens:
            has_one_output = not (self._entropy or has_two_logprobs or teaching)
            if has_one_output and model.has_frozen_head(states):
                way = run_with_slopes
            elif self._objective is not None:
                way = partial(run_with_backward, loss_of)
        return to_outputs(run_in_chunks(head, states, self._head_tokens, way), slice(None), values)


class RescoringPass:
    """All that sampling would have kept of given responses, with the sets that it would allow.

    `restrict` takes log-probs, a mask policy's logits and the positions in their turns. A token
    that was drawn stays in its set, although the sampler may have put the boundary elsewhere.
    """

    def __init__(
        self,
        sequences: Sequences,
        temperature: float,
        head_tokens: int,
        restrict: Restrict,
        codec: SetCodec | None,
        is_masked: bool,
    ) -> None:
        self._sequences = sequences
        self._temperature = temperature
        self._head_tokens = head_tokens
        self._restrict = restrict
        self._codec = codec
        self._is_masked = is_masked

    def run(self, network: Network) -> tuple[Outputs, Tensor | None]:
        sequences, twin = self._sequences, network.mask_policy if self._is_masked else None
        states, tokens = network.policy.response_states(sequences), _tokens(sequences)
        twin_states = None if twin is None else twin.response_states(sequences)
        positions = on_device(_positions_in_turns(sequences), tokens.device)

        def head(own: Tensor, rows: slice) -> Results:
            logits = apply_temperature(network.policy.logits(own), self._temperature)
            if self._codec is None:
                logprobs, entropy = token_logprobs(logits, tokens[rows], None, True)
                return logprobs, entropy, logprobs, None
            liked = None if twin is None or twin_states is None else twin.logits(twin_states[rows])
            logits, drawn = logits.log_softmax(-1), tokens[rows, None]
            allowed = self._restrict(logits, liked, positions[rows, None]) > -inf
            logprobs, entropy = token_logprobs(
                logits, tokens[rows], allowed.scatter_(1, drawn, True), True
            )
            return logprobs, entropy, logits.gather(1, drawn)[:, 0], self._codec.pack(allowed)

        results = (
            *run_in_chunks(head, states, self._head_tokens, recompute),
            network.shared_values(states),
        )
        logprobs, entropy, unrestricted, packed, values = _align_all(
            results, sequences, _slots(sequences)
        )
        return Outputs(logprobs, entropy, values, unrestricted), packed


def _positions_in_turns(sequences: Sequences) -> list[int]:
    positions: list[int] = []
    for slots in sequences.slots:
        for before, slot in pairwise([-2, *slots]):
            positions.append(positions[-1] + 1 if slot == before + 1 else 0)
    return positions


class QPass:
    """The policy and its Q heads on given responses, `head_tokens` positions at a time."""

    def __init__(self, sequences: Sequences, head_tokens: int) -> None:
        self._sequences = sequences
        self._head_tokens = head_tokens

    def run(self, network: Network) -> ActionValues:
        policy, heads, tokens = network.policy, network.q_heads, _tokens(self._sequences)
        assert heads is not None
        states = policy.response_states(self._sequences)

        def head(own: Tensor, rows: slice) -> tuple[Tensor, ...]:
            logprobs, _ = token_logprobs(policy.logits(own).float(), tokens[rows], None, False)
            return logprobs, *heads.of_tokens(policy.hidden(own), tokens[rows])

        outputs = run_in_chunks(head, states, self._head_tokens, recompute)
        return ActionValues(*_align_all(outputs, self._sequences, _slots(self._sequences)))


def _tokens(sequences: Sequences) -> Tensor:
    scored = zip(sequences.responses, sequences.slots, strict=True)
    tokens = [ids[at] for ids, slots in scored for at in slots]
    return on_device(tokens, sequences.mask.device)


def _slots(sequences: Sequences) -> tuple[Tensor, Tensor]:
    return coordinates(sequences.slots, sequences.mask.device)


def _align(values: Tensor, sequences: Sequences) -> PerToken:
    return _align_all((values,), sequences, _slots(sequences))[0]


def _align_all(results: Results, sequences: Sequences, places: tuple[Tensor, Tensor]) -> list[Any]:
    shape = sequences.mask.shape
    return [
        None
        if values is None
        else values.new_zeros(shape + values.shape[1:]).index_put(places, values)
        for values in results
    ]


def run_in_chunks(head: Head, states: Tensor, size: int, way: Way) -> Results:
    """Apply the head to `size` states at a time, and concatenate each of its results."""
    count, chunks = len(states), []
    for end in reversed(range(count, 0, -size)):
        rows = slice(max(end - size, 0), end)
        # Backward begins with the last chunk, so that one is full, and is simply kept.
        is_kept = end == count or not torch.is_grad_enabled()
        chunks.append(head(states[rows], rows) if is_kept else way(head, states[rows], rows))
    return tuple(None if own[0] is None else torch.cat(own) for own in zip(*chunks, strict=True))


def recompute(head: Head, states: Tensor, rows: slice) -> Results:
    return checkpoint(head, states, rows, use_reentrant=False, preserve_rng_state=False)


def run_with_slopes(head: Head, states: Tensor, rows: slice) -> Results:
    """Run a frozen head with one output a position, and take its gradient at once.

    The loss can only scale that gradient, so the logits are never computed again.
    """
    leaves = states.detach().requires_grad_()
    numbers, *others = head(leaves, rows)
    assert numbers is not None and all(other is None for other in others)
    (slopes,) = torch.autograd.grad(numbers.sum(), leaves)
    zeros = ((states - states.detach()).float() * slopes).sum(-1)
    return numbers.detach() + zeros, *others


def run_with_backward(
    loss_of: Callable[[Results, slice], Tensor], head: Head, states: Tensor, rows: slice
) -> Results:
    """Run the head, and backpropagate these positions' part of the loss through it at once.

    The head's weights then have their gradient, and that of the states waits for the real pass.
    """
    leaves = states.detach().requires_grad_()
    results = head(leaves, rows)
    loss_of(results, rows).backward()
    numbers = (None if result is None else result.detach() for result in results)
    return _WithKnownGradient.apply(states, leaves.grad, *numbers)


class _WithKnownGradient(torch.autograd.Function):
    """Ties numbers to the states that they came from, whose gradient is known already."""

    @staticmethod
    def forward(ctx: Any, _states: Tensor, gradient: Tensor, *numbers: Tensor | None) -> Results:
        ctx.save_for_backward(gradient)
        return numbers

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Results:
        return *ctx.saved_tensors, None, *(None for _ in incoming)
