"""The kinds of work that the network does."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from onetrunk.indices import on_device
from onetrunk.model.decoding import Decoding
from onetrunk.model.network import Network
from onetrunk.ops.batching import coordinates
from onetrunk.ops.logprobs import tempered, token_logprobs
from onetrunk.types import ActionValues, Logits, Outputs, PerToken, Sequences


class Prediction(NamedTuple):
    logits: Logits
    values: Tensor | None  # a shared critic's
    mask_logits: Logits | None = None


class NextToken:
    """One step of decoding: the policy, guided by any Q heads, and if `masked` the mask policy."""

    def __init__(self, decoding: Decoding, masked: bool, guidance: float) -> None:
        self._decoding = decoding
        self._masked = masked
        self._guidance = guidance

    def run(self, network: Network) -> Prediction:
        policy = network.policy
        twins = [network.mask_policy] if self._masked and network.mask_policy else []
        states = self._decoding.next_states(policy, *twins)
        logits = [model.logits(own) for model, own in zip([policy, *twins], states, strict=True)]
        if network.q_heads is not None and self._guidance:
            advantages = network.q_heads.advantages(policy.hidden(states[0]))
            logits[0] = advantages.mul_(self._guidance).add_(logits[0])
        return Prediction(logits[0], network.shared_values(states[0]), *logits[1:])


class Values:
    """A separate critic's values."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences

    def run(self, network: Network) -> PerToken:
        assert network.critic is not None and network.value_head is not None
        states = network.critic.response_states(self._sequences)
        return _aligned(network.value_head(network.critic.hidden(states)), self._sequences)


class Scoring:
    """Log-probs of given responses: the policy's over the allowed set, or the reference's over all.

    The head sees `head_tokens` response positions at a time.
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
    ) -> None:
        self._sequences = sequences
        self._temperature = temperature
        self._head_tokens = head_tokens
        self._reference = reference
        self._entropy = entropy
        self._values = values
        self._unrestricted = unrestricted

    def run(self, network: Network) -> Outputs:
        sequences = self._sequences
        model = network.reference if self._reference else network.policy
        assert model is not None
        states = model.response_states(sequences)
        values = None
        if self._values:
            shared = network.shared_values(states)
            values = (
                Values(sequences).run(network) if shared is None else _aligned(shared, sequences)
            )

        tokens, sets = _tokens(sequences), None if self._reference else sequences.allowed
        packed = sets.packed[_slots(sequences)] if sets else tokens

        def head(rows: slice) -> tuple[Tensor | None, ...]:
            logits = tempered(model.logits(states[rows]), self._temperature)
            allowed = sets.codec.unpack(packed[rows], logits.shape[1]) if sets else None
            logprobs, entropy = token_logprobs(logits, tokens[rows], allowed, self._entropy)
            if not (self._unrestricted and sets):
                return logprobs, entropy, logprobs if self._unrestricted else None
            return logprobs, entropy, token_logprobs(logits, tokens[rows], None, False)[0]

        logprobs, entropy, unrestricted = _in_chunks(head, sequences, self._head_tokens)
        return Outputs(logprobs, entropy, values, unrestricted)


class Valuing:
    """The policy and its Q heads on given responses, `head_tokens` positions at a time."""

    def __init__(self, sequences: Sequences, head_tokens: int) -> None:
        self._sequences = sequences
        self._head_tokens = head_tokens

    def run(self, network: Network) -> ActionValues:
        policy, heads, tokens = network.policy, network.q_heads, _tokens(self._sequences)
        assert heads is not None
        states = policy.response_states(self._sequences)

        def head(rows: slice) -> tuple[Tensor, ...]:
            logprobs, _ = token_logprobs(
                policy.logits(states[rows]).float(), tokens[rows], None, False
            )
            return logprobs, *heads.of_tokens(policy.hidden(states[rows]), tokens[rows])

        return ActionValues(*_in_chunks(head, self._sequences, self._head_tokens))


def _in_chunks(
    head: Callable[[slice], tuple[Tensor | None, ...]], sequences: Sequences, size: int
) -> list[Any]:
    """Each of the head's outputs for all scored tokens, aligned with the responses."""
    count, chunks = sum(map(len, sequences.slots)), []
    for end in reversed(range(count, 0, -size)):
        rows = slice(max(end - size, 0), end)
        # Backward begins with the last chunk, so that one is full, and kept, not recomputed.
        if torch.is_grad_enabled() and end < count:
            chunks.append(checkpoint(head, rows, use_reentrant=False, preserve_rng_state=False))
        else:
            chunks.append(head(rows))
    return [
        None if parts[0] is None else _aligned(torch.cat(parts), sequences)
        for parts in zip(*chunks, strict=True)
    ]


def _tokens(sequences: Sequences) -> Tensor:
    scored = zip(sequences.responses, sequences.slots, strict=True)
    tokens = [ids[at] for ids, slots in scored for at in slots]
    return on_device(tokens, sequences.mask.device)


def _slots(sequences: Sequences) -> tuple[Tensor, Tensor]:
    return coordinates(sequences.slots, sequences.mask.device)


def _aligned(values: Tensor, sequences: Sequences) -> PerToken:
    shape = sequences.mask.shape + values.shape[1:]
    return values.new_zeros(shape).index_put(_slots(sequences), values)
