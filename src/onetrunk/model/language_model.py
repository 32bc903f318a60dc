"""A transformers model of either kind, as two halves: ids to states, and states to logits."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from onetrunk.model.anatomy import Anatomy
from onetrunk.model.surgery import answering, replaying
from onetrunk.ops.batching import coordinates, length_mask, pad
from onetrunk.types import Ids, Logits, Sequences

# The decoder's last hidden states. Where the head cannot run apart, its logits are appended.
States = Annotated[Tensor, "... D"]


@dataclass(frozen=True)
class Shortcuts:
    """The fast paths that were seen to be exact for this model. The defaults are the plain path."""

    chunked_head: bool = False
    kv_cache: bool = False
    chunked_prefill: bool = False
    frozen_encoder: bool = False
    frozen_blocks: range = range(0)  # those whose output is recorded once and replayed
    twin_decoding: bool = False  # a twin that decodes beside the policy skips those blocks


class Encoded(NamedTuple):
    states: Annotated[Tensor, "B L D"]
    mask: Annotated[Tensor, "B L"]

    @classmethod
    def of(cls, rows: list[Tensor]) -> Self:
        mask = length_mask([len(row) for row in rows], rows[0].device)
        return cls(pad_sequence(rows, batch_first=True), mask.long())


class LanguageModel(nn.Module):
    def __init__(self, model: Any, anatomy: Anatomy, shortcuts: Shortcuts) -> None:
        super().__init__()
        self.model = model
        self.anatomy = anatomy
        self.shortcuts = shortcuts
        # It moves with the other buffers, while a sharded weight may wait on the host.
        self._place: Tensor = nn.Buffer(torch.empty(0, device=model.device), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._place.device

    def context(self, prompt: Ids) -> Ids:
        """What the decoder reads before the response."""
        return self.anatomy.start_ids or prompt

    def encode(self, prompts: list[Ids]) -> Encoded:
        assert self.anatomy.encoder is not None
        ids, mask = pad(prompts, self.device)
        encoder = self.model.get_submodule(self.anatomy.encoder)
        return Encoded(encoder(input_ids=ids, attention_mask=mask)[0], mask)

    def response_states(self, sequences: Sequences) -> States:
        """The N states from which the scored response tokens were predicted."""
        contexts = [self.context(prompt) for prompt in sequences.prompts]
        inputs = [c + r[:-1] for c, r in zip(contexts, sequences.responses, strict=True)]
        ids, _ = pad(inputs, self.device)
        frozen = sequences.frozen or []
        encoded = None
        known = [states.encoder for states in frozen if states.encoder is not None]
        if known and self.shortcuts.frozen_encoder:
            encoded = Encoded.of(known)
        elif self.anatomy.encoder is not None:
            encoded = self.encode(sequences.prompts)
        with ExitStack() as changes:
            known = [states.blocks for states in frozen if states.blocks is not None]
            if known and (skipped := self.shortcuts.frozen_blocks):
                hidden = pad_sequence(known, batch_first=True)
                changes.enter_context(replaying(self.model, self.anatomy, skipped, hidden))
            # Padding on the right is never attended to, so the mask is full, which suits SDPA.
            states = self.decode(ids, torch.ones_like(ids), encoded, use_cache=False)
        columns = [
            [len(context) - 1 + slot for slot in slots]
            for context, slots in zip(contexts, sequences.slots, strict=True)
        ]
        return states[coordinates(columns, self.device)]

    def decode(self, ids: Tensor, mask: Tensor, encoded: Encoded | None, **options: Any) -> States:
        """The model's own forward pass, with nothing left for the head to do."""
        if encoded is None:
            inputs = {"input_ids": ids, "attention_mask": mask}
        else:
            inputs = {"decoder_input_ids": ids, "decoder_attention_mask": mask}
            inputs |= _encoder_inputs(*encoded)
        caught = []

        def catch(_module: nn.Module, _inputs: Any, output: Any) -> None:
            caught.append(output.last_hidden_state)
            if self.shortcuts.chunked_head:
                output.last_hidden_state = caught[0][:, :0].detach()

        with self.model.get_submodule(self.anatomy.decoder).register_forward_hook(catch):
            logits = self.model(**inputs, **options).logits
        return caught[0] if self.shortcuts.chunked_head else torch.cat([caught[0], logits], -1)

    def hidden(self, states: States) -> Tensor:
        return states[..., : self.anatomy.width]

    def logits(self, states: States) -> Logits:
        """The model's own forward pass again, with nothing left for the decoder to do.

        Whatever a family does around its output layer (a rescaling, a bias, a cap) is included.
        """
        if not self.shortcuts.chunked_head:
            return states[..., self.anatomy.width :]
        hidden = states[None]
        inputs: dict[str, Any] = {"inputs_embeds": hidden}
        if self.anatomy.encoder is not None:
            inputs = {"decoder_inputs_embeds": hidden, **_encoder_inputs(hidden, None)}
        output = self.anatomy.decoder_output(last_hidden_state=hidden)
        with answering(self.model, self.anatomy.decoder, lambda: output):
            return self.model(**inputs, use_cache=False).logits.squeeze(0)


def _encoder_inputs(states: Any, mask: Tensor | None) -> dict[str, Any]:
    return {"encoder_outputs": BaseModelOutput(last_hidden_state=states), "attention_mask": mask}
