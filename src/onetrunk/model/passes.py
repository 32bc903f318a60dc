"""The kinds of work that the network does."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from onetrunk.model.decoding import Decoding
from onetrunk.model.language_model import LanguageModel, States
from onetrunk.model.network import Network
from onetrunk.ops.batching import spans
from onetrunk.ops.logprobs import tempered, token_logprobs
from onetrunk.types import Logits, Outputs, PerToken, Sequences, SetCodec


class Prediction(NamedTuple):
    logits: Logits
    values: Tensor | None  # a shared critic's


class NextToken:
    """One step of decoding with the policy."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding

    def run(self, network: Network) -> Prediction:
        policy = network.policy
        states = self._decoding.next_states(policy)
        values = network.value_head(policy.hidden(states)) if network.critic is None else None
        return Prediction(policy.logits(states), values)


class Values:
    """The critic's values alone."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences

    def run(self, network: Network) -> PerToken:
        critic = network.critic or network.policy
        values = network.value_head(critic.hidden(critic.response_states(self._sequences)))
        return _aligned(values, self._sequences)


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
    ) -> None:
        self._sequences = sequences
        self._temperature = temperature
        self._head_tokens = head_tokens
        self._reference = reference
        self._entropy = entropy

    def run(self, network: Network) -> Outputs:
        sequences = self._sequences
        model = network.reference if self._reference else network.policy
        states = model.response_states(sequences)
        if self._reference:
            values = None
        elif network.critic is None:
            values = _aligned(network.value_head(model.hidden(states)), sequences)
        else:
            values = Values(sequences).run(network)

        tokens = torch.tensor([t for ids in sequences.responses for t in ids], device=model.device)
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
    lengths = [len(response) for response in sequences.responses]
    return spans([0] * len(lengths), lengths, sequences.mask.device)


def _aligned(values: Tensor, sequences: Sequences) -> PerToken:
    return values.new_zeros(sequences.mask.shape).index_put(_slots(sequences), values)
