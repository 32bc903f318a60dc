"""The kinds of work that the network does."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from onetrunk.model.decoding import Decoding
from onetrunk.model.language_model import LanguageModel, States
from onetrunk.model.network import Network
from onetrunk.ops.batching import coordinates
from onetrunk.ops.logprobs import tempered, token_logprobs
from onetrunk.types import Logits, Outputs, PerToken, Sequences, SetCodec


class Prediction(NamedTuple):
    logits: Logits
    values: Tensor | None  # a shared critic's
    mask_logits: Logits | None = None


class NextToken:
    """One step of decoding with the policy and, if `masked`, with the mask policy."""

    def __init__(self, decoding: Decoding, masked: bool) -> None:
        self._decoding = decoding
        self._masked = masked

    def run(self, network: Network) -> Prediction:
        policy = network.policy
        twins = [network.mask_policy] if self._masked and network.mask_policy else []
        states = self._decoding.next_states(policy, *twins)
        logits = [model.logits(own) for model, own in zip([policy, *twins], states, strict=True)]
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
    ) -> None:
        self._sequences = sequences
        self._temperature = temperature
        self._head_tokens = head_tokens
        self._reference = reference
        self._entropy = entropy
        self._values = values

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

        scored = zip(sequences.responses, sequences.slots, strict=True)
        tokens = torch.tensor(
            [ids[at] for ids, slots in scored for at in slots], device=model.device
        )
        packed, codec = None, None
        if sequences.allowed is not None and not self._reference:
            packed, codec = sequences.allowed.packed[_slots(sequences)], sequences.allowed.codec
        chunks = []
        for end in reversed(range(len(tokens), 0, -self._head_tokens)):
            rows = slice(max(end - self._head_tokens, 0), end)
            inputs = (model, states[rows], tokens[rows], packed if packed is None else packed[rows])
            # Backward begins with the last chunk, so that one is full, and kept, not recomputed.
            if states.requires_grad and end < len(tokens):
                chunks.append(checkpoint(self._head, *inputs, codec, use_reentrant=False))
            else:
                chunks.append(self._head(*inputs, codec))
        logprobs, entropy = zip(*chunks, strict=True)
        return Outputs(
            _aligned(torch.cat(logprobs), sequences),
            _aligned(torch.cat(entropy), sequences) if self._entropy else None,
            values,
        )

    def _head(
        self,
        model: LanguageModel,
        states: States,
        tokens: Tensor,
        packed: Tensor | None,
        codec: SetCodec | None,
    ) -> tuple[Tensor, Tensor | None]:
        logits = tempered(model.logits(states), self._temperature)
        allowed = None if codec is None or packed is None else codec.unpack(packed, logits.shape[1])
        return token_logprobs(logits, tokens, allowed, self._entropy)


def _slots(sequences: Sequences) -> tuple[Tensor, Tensor]:
    return coordinates(sequences.slots, sequences.mask.device)


def _aligned(values: Tensor, sequences: Sequences) -> PerToken:
    return values.new_zeros(sequences.mask.shape).index_put(_slots(sequences), values)
