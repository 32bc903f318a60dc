"""The records that pass between layers, and the legend of tensor axes.

    B  sequences             T  response slots, as many as the step's longest response has tokens
    L  input positions       N  real response tokens of a batch, without padding
    D  hidden width          V  vocabulary

Every per-token tensor is aligned with the response: slot t describes the choice of response token
t. A mask marks the slots that carry a loss, and may have gaps, as for a user's later turns or a
tool's output. It never comes from token values, so the pad id may equal any other.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onetrunk.core.ops.transfer import on_device, take_rows

PerToken = Annotated[Tensor, "B T"]
PerSequence = Annotated[Tensor, "B"]
Mask = Annotated[Tensor, "B T", bool]
Logits = Annotated[Tensor, "N V"]
TokenSets = Annotated[Tensor, "N V", bool]

Ids = list[int]
Row = dict[str, Any]
Messages = list[dict[str, Any]]
Metrics = dict[str, float]


class Prompt(NamedTuple):
    row: Row  # as in the data: before template and truncation
    ids: Ids


class Text(NamedTuple):
    """One sequence of an offline method. For a classifier, `prompt` is what a pair shares."""

    prompt: Ids
    response: Ids
    given: Ids  # the response's slots that carry no loss, such as a user's later turns

    @property
    def ids(self) -> Ids:
        return self.prompt + self.response

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response)

    @property
    def loss_mask(self) -> list[bool]:
        given = set(self.given)
        return [slot not in given for slot in range(len(self.response))]

    @property
    def labels(self) -> int:
        return len(self.response) - len(self.given)


Example = list[Text]  # what one row becomes, such as the two sides of a pair


class Extent(NamedTuple):
    """The lengths of a set of sequences, in tokens."""

    prompt: int  # the longest
    response: int  # the longest
    longest: int
    shortest: int

    def continued(self, least: int, most: int) -> "Extent":
        """Return the lengths after adding responses of `least` to `most` tokens."""
        return Extent(self.prompt, most, self.longest + most, self.shortest + max(least, 1))


class SetCodec(Protocol):
    """A compact form for the sets of tokens that could be drawn."""

    def pack(self, allowed: TokenSets) -> Tensor: ...

    def unpack(self, packed: Tensor, vocabulary: int) -> TokenSets: ...


class AllowedSets(NamedTuple):
    """The tokens that could be sampled at each slot. Selections share the one large tensor."""

    packed: Annotated[Tensor, "any T *"]
    places: list[int | None]  # each sequence's row of it. None: another process holds the sets.
    codec: SetCodec

    @classmethod
    def stack(cls, rows: Sequence[Tensor | None], codec: SetCodec) -> Self:
        """Copy each sequence's sets into a new tensor."""
        held, numbers = [row for row in rows if row is not None], count()
        packed = pad_sequence(held, batch_first=True) if held else torch.empty(0)
        return cls(packed, [None if row is None else next(numbers) for row in rows], codec)

    def unbind(self) -> list[Tensor | None]:
        return [None if place is None else self.packed[place] for place in self.places]

    def select(self, indices: Sequence[int]) -> Self:
        return self._replace(places=[self.places[index] for index in indices])

    def unpack(self, rows: Tensor, slots: Tensor, vocabulary: int) -> TokenSets:
        """The sets at these coordinates, which count the sequences and not the rows of `packed`."""
        places = on_device(self.places, rows.device)[rows]
        return self.codec.unpack(self.packed[places, slots], vocabulary)


class FrozenStates(NamedTuple):
    """The cached outputs of the frozen encoder and blocks for one sequence."""

    encoder: Annotated[Tensor, "L D"] | None
    blocks: Annotated[Tensor, "L D"] | None


class Teaching(NamedTuple):
    """Another model's distribution at each slot that carries a loss, kept without its logits."""

    states: list[Annotated[Tensor, "N D"]]  # for each sequence, on the host
    head: Callable[[Tensor], Logits]

    def select(self, indices: Sequence[int]) -> Self:
        return self._replace(states=[self.states[index] for index in indices])


@dataclass(frozen=True)
class Sequences:
    """Prompts and responses as token ids, with all that is needed to score them again."""

    prompts: list[Ids]
    responses: list[Ids]
    mask: Mask  # the slots that carry a loss
    allowed: AllowedSets | None = None
    frozen: list[FrozenStates] | None = None
    loss_mask: list[list[bool]] | None = None  # `mask` on the host. None: it has no gaps.
    owner_ranks: list[int] | None = None  # the process that holds each one's frozen states and sets
    teaching: Teaching | None = None

    @classmethod
    def of(
        cls,
        prompts: list[Ids],
        responses: list[Ids],
        device: torch.device,
        loss_mask: list[list[bool]] | None = None,
    ) -> Self:
        flags = loss_mask or [[True] * len(response) for response in responses]
        width = max(map(len, responses))
        mask = on_device([row + [False] * (width - len(row)) for row in flags], device).bool()
        return cls(prompts, responses, mask, loss_mask=flags)

    @classmethod
    def of_texts(cls, texts: Sequence[Text], device: torch.device) -> Self:
        prompts, responses = [text.prompt for text in texts], [text.response for text in texts]
        return cls.of(prompts, responses, device, [text.loss_mask for text in texts])

    @property
    def examples(self) -> list[Example]:
        return [[Text(p, r, [])] for p, r in zip(self.prompts, self.responses, strict=True)]

    @cached_property
    def slots(self) -> list[Ids]:
        """The slots that carry a loss, for each response."""
        if self.loss_mask is None:
            return [list(range(len(response))) for response in self.responses]
        return [[slot for slot, counts in enumerate(row) if counts] for row in self.loss_mask]

    def select(self, indices: list[int]) -> Self:
        return type(self)(
            [self.prompts[index] for index in indices],
            [self.responses[index] for index in indices],
            take_rows(self.mask, indices),
            self.allowed and self.allowed.select(indices),
            self.frozen and [self.frozen[index] for index in indices],
            self.loss_mask and [self.loss_mask[index] for index in indices],
            self.owner_ranks and [self.owner_ranks[index] for index in indices],
            self.teaching and self.teaching.select(indices),
        )


class Outputs(NamedTuple):
    """One scoring pass. All but the log-probs are there only when the pass asked for them."""

    logprobs: PerToken
    entropy: PerToken | None = None
    values: PerToken | None = None
    unrestricted_logprobs: PerToken | None = None
    teacher_kl: PerToken | None = None  # over the vocabulary, where the sequences have a teaching


class Terms(NamedTuple):
    """Unreduced loss terms. The loop sums them under the mask and divides once a step."""

    loss: Tensor
    mask: Tensor
    logged: Mapping[str, Tensor]


class ActionValues(NamedTuple):
    """One pass through the policy and its Q heads, at the response's own tokens."""

    logprobs: PerToken
    values: PerToken
    target_q: PerToken  # the smaller of the two targets', without a gradient
    q: Annotated[Tensor, "B T 2"]
    q_logprobs: Annotated[Tensor, "B T 2"]  # with each head's values read as logits


Ending = Literal["answered", "terminated", "truncated", "max_turns", "max_tokens", "broken"]


@dataclass
class Episode:
    """What happened in a rollout of several turns."""

    prompt: Prompt  # with the first observation
    messages: Messages  # after the prompt
    ending: Ending
    earned: list[float] | None  # the environment's reward for each token
    turns: int
    calls: int
    errors: int  # among the calls
    fault: str | None  # why it is broken
    environment: Any  # only in the process that played it, and until its step is done

    @property
    def last_reply(self) -> str:
        replies = (turn for turn in reversed(self.messages) if turn["role"] == "assistant")
        return next((turn["content"] for turn in replies), "")


@dataclass(frozen=True)
class Rollouts:
    """Sampled responses, and what the policy knew when it drew them."""

    rows: Sequence[Row]
    completions: list[str]  # without the stop token or stop string
    sequences: Sequences
    finished: PerSequence  # ended by a stop, not by the length limit
    logprobs: PerToken  # renormalised over the allowed set
    unrestricted_logprobs: PerToken
    entropy: PerToken
    values: PerToken | None  # a shared critic's; a separate one runs with the reference
    # Those of the draws, if `logprobs` are the policy's from a pass of its own.
    sampler_logprobs: PerToken | None = None
    episodes: list[Episode] | None = None

    @property
    def completion_ids(self) -> list[Ids]:
        return self.sequences.responses

    @property
    def mask(self) -> Mask:
        return self.sequences.mask


@dataclass(frozen=True)
class Scores:
    per_token: PerToken  # the weighted sum; a score for the whole response is on its last token
    by_name: dict[str, list[float | None]]  # each reward's own total for each sample, unweighted
    scored: PerSequence  # false for a sample without a score, whose row of `per_token` is 0
    unparsed: dict[str, list[bool]] = field(default_factory=dict)  # each judge's failed answers

    @property
    def total(self) -> PerSequence:
        """Each sample's weighted sum, and NaN for one that is unscored."""
        return self.per_token.sum(-1).where(self.scored, torch.nan)

    def list_totals(self) -> list[float | None]:
        pairs = zip(self.total.tolist(), self.scored.tolist(), strict=True)
        return [total if is_scored else None for total, is_scored in pairs]
