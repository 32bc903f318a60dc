"""A transformers model of either kind, as two halves: ids to states, and states to logits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from onetrunk.core.ops.batching import attention_mask, coordinates, pad
from onetrunk.core.ops.transfer import constant, on_device
from onetrunk.core.types import FrozenStates, Ids, Logits, Sequences
from onetrunk.model.kv_cache.prefixes import (
    Prefixes,
    build_continuation,
    prefix_length,
    record_prefixes,
)
from onetrunk.model.loading.trainable import trains
from onetrunk.model.network.anatomy import Anatomy
from onetrunk.model.patches.cpu_attention import speed_up_attention
from onetrunk.model.patches.long_rope import LongRope
from onetrunk.model.patches.reroute import run_at, skip_blocks, stub_module

# The decoder's last hidden states. Where the head cannot run apart, its logits are appended.
States = Annotated[Tensor, "... D"]

WORTH_TRIMMING = 3 / 4  # the largest share of the positions for which picking them out pays


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that were seen to be exact for this model. The defaults are the plain path."""

    chunked_head: bool = False
    kv_cache: bool = False
    chunked_prefill: bool = False
    continuous_batching: bool = False
    frozen_encoder: bool = False
    frozen_blocks: range = range(0)  # those whose output is recorded once and replayed
    twin_decoding: bool = False  # a twin that decodes beside the policy skips those blocks
    shared_prompts: bool = False
    shared_cache: bool = False
    trimmed_last_block: bool = False
    cuda_graphs: bool = False


class Encoded(NamedTuple):
    states: Annotated[Tensor, "B L D"]
    mask: Annotated[Tensor, "B L"]

    @classmethod
    def of(cls, rows: list[Tensor]) -> Self:
        mask = attention_mask([len(row) for row in rows], rows[0].device)
        return cls(pad_sequence(rows, batch_first=True), mask)


class LanguageModel(nn.Module):
    def __init__(self, model: Any, anatomy: Anatomy, fast_paths: FastPaths) -> None:
        super().__init__()
        self.model = model
        self.anatomy = anatomy
        self.fast_paths = fast_paths
        self.prefixes: Prefixes | None = None
        # Sampling cannot know how long a response will be, so LongRoPE goes by its limit.
        self.response_limit = 0
        # It moves with the other buffers, while a sharded weight may wait on the host.
        self._place: Tensor = nn.Buffer(torch.empty(0, device=model.device), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._place.device

    @property
    def long_rope(self) -> LongRope:
        return LongRope(self.model, self.anatomy.long_ropes)

    def context(self, prompt: Ids) -> Ids:
        """Return the ids that the decoder reads before the response."""
        return self.anatomy.start_ids or prompt

    def encode(self, prompts: list[Ids]) -> Encoded:
        assert self.anatomy.encoder is not None
        ids, mask = pad(prompts, self.device)
        encoder = self.model.get_submodule(self.anatomy.encoder)
        with self._attending(0):
            return Encoded(encoder(input_ids=ids, attention_mask=mask)[0], mask)

    @property
    def depth(self) -> int:
        return len(self.model.get_submodule(self.anatomy.blocks))

    @property
    def learns_from_prompts(self) -> bool:
        return trains(self.model.get_submodule(self.anatomy.encoder or self.anatomy.decoder))

    def read_prompts(self, prompts: list[Ids], frozen: list[FrozenStates]) -> Prefixes:
        if self.anatomy.encoder is not None:
            return Prefixes(prompts, {"encoder": self._encode_or_reuse(prompts, frozen).states})

        def run(rows: list[Ids], cache: Cache) -> Tensor:
            ids, _ = pad(rows, self.device)
            spans = [slice(max(prefix_length(prompt), 1)) for prompt in prompts]
            width = ids.shape[1]
            unread = self.read_only_at([[width - 1]] * len(rows), width)  # some parts need one
            with self._above_frozen(frozen, spans), unread:
                options = self.anatomy.caching.options(cache)
                return self.decode(ids, _full_mask(ids), None, **options)

        return record_prefixes(prompts, self.depth, run)

    def response_states(self, sequences: Sequences) -> States:
        """Compute the N hidden states that predict the scored response tokens."""
        prompts, frozen, encoded = sequences.prompts, sequences.frozen or [], None
        if self.anatomy.encoder is not None:
            encoded = self._encode_or_reuse(prompts, frozen)
        prefixes = self.prefixes if encoded is None else None
        starts = [prefix_length(prompt) if prefixes else 0 for prompt in prompts]
        contexts = [self.context(p)[start:] for p, start in zip(prompts, starts, strict=True)]
        inputs = [c + r[:-1] for c, r in zip(contexts, sequences.responses, strict=True)]
        ids, _ = pad(inputs, self.device)
        mask, options = _full_mask(ids), {"use_cache": False}
        if prefixes:
            lengths = list(map(len, inputs))
            cache, mask, positions = build_continuation(prefixes, prompts, lengths, self.depth)
            options = self.anatomy.caching.options(cache, positions)
        columns = [
            [len(context) - 1 + slot for slot in slots]
            for context, slots in zip(contexts, sequences.slots, strict=True)
        ]
        spans = [slice(start, None) for start in starts]
        texts = zip(prompts, sequences.responses, strict=True)
        rope, limit = self.long_rope, self.response_limit
        totals = rope.lengths((len(p) + max(len(r), limit) for p, r in texts), self.device)
        trimming = self.read_only_at(columns, ids.shape[1])
        with self._above_frozen(frozen, spans), trimming, rope.by_row(totals):
            states = self.decode(ids, mask, encoded, **options)
        return states[coordinates(columns, self.device)]

    @contextmanager
    def read_only_at(self, columns: list[list[int]], width: int) -> Iterator[None]:
        """Run the last block fully only at `columns`, and elsewhere just for keys and values."""
        places = [row * width + at for row, chosen in enumerate(columns) for at in chosen]
        count, first = len(columns) * width, 0
        with ExitStack() as routes:
            if self.fast_paths.trimmed_last_block and 0 < len(places) <= WORTH_TRIMMING * count:
                parts = list(map(self.model.get_submodule, self.anatomy.positionwise))
                routes.enter_context(run_at(parts, on_device(places, self.device), count))
                first = min(chosen[0] for chosen in columns if chosen)
            if width > 1:
                routes.enter_context(self._attending(first))
            yield

    def _attending(self, first: int) -> AbstractContextManager[None]:
        last_block = f"{self.anatomy.blocks}.{self.depth - 1}."
        return speed_up_attention(
            (self.model.get_submodule(path), first if path.startswith(last_block) else 0)
            for path in self.anatomy.attentions
            if self.device.type == "cpu"
        )

    def _encode_or_reuse(self, prompts: list[Ids], frozen: list[FrozenStates]) -> Encoded:
        if self.prefixes is not None:
            mask = attention_mask(list(map(len, prompts)), self.device)
            states = self.prefixes.states["encoder"][:, : mask.shape[1]]
            states = states if self.learns_from_prompts else states.detach()
            return Encoded(self.prefixes.make_picker(prompts)(states).contiguous(), mask)
        known = [states.encoder for states in frozen if states.encoder is not None]
        return (
            Encoded.of(known) if known and self.fast_paths.frozen_encoder else self.encode(prompts)
        )

    def _above_frozen(
        self, frozen: list[FrozenStates], spans: list[slice]
    ) -> AbstractContextManager[None]:
        """Skip the frozen blocks, if their outputs at these positions are cached."""
        rows = zip(frozen, spans, strict=False)
        known = [states.blocks[span] for states, span in rows if states.blocks is not None]
        if not (known and (skipped := self.fast_paths.frozen_blocks)):
            return nullcontext()
        return skip_blocks(self.model, self.anatomy, skipped, pad_sequence(known, batch_first=True))

    def decode(self, ids: Tensor, mask: Tensor, encoded: Encoded | None, **options: Any) -> States:
        """Compute hidden states by the model's forward pass, skipping the head where possible."""
        if encoded is None:
            inputs = {"input_ids": ids, "attention_mask": mask}
        else:
            inputs = {"decoder_input_ids": ids, "decoder_attention_mask": mask}
            inputs |= _encoder_inputs(*encoded)
        caught = []

        def catch(_module: nn.Module, _inputs: Any, output: Any) -> None:
            caught.append(output.last_hidden_state)
            if self.fast_paths.chunked_head:
                output.last_hidden_state = caught[0][:, :0].detach()

        with self.model.get_submodule(self.anatomy.decoder).register_forward_hook(catch):
            logits = self.model(**inputs, **options).logits
        return caught[0] if self.fast_paths.chunked_head else torch.cat([caught[0], logits], -1)

    def hidden(self, states: States) -> Tensor:
        return states[..., : self.anatomy.width]

    def has_frozen_head(self, states: States) -> bool:
        return self.fast_paths.chunked_head and not self.logits(states[:0].detach()).requires_grad

    def logits(self, states: States) -> Logits:
        """Compute logits by the model's forward pass, with the decoder stubbed out.

        Whatever a family does around its output layer (a rescaling, a bias, a cap) is included.
        """
        if not self.fast_paths.chunked_head:
            return states[..., self.anatomy.width :]
        hidden = states[None]
        # Any token will do. Given states, Gemma 4 would search its vocabulary for their ids.
        inputs: dict[str, Any] = {"input_ids": constant((0,), states.device)[None]}
        if self.anatomy.encoder is not None:
            inputs = {"decoder_inputs_embeds": hidden, **_encoder_inputs(hidden, None)}
        output = self.anatomy.decoder_output(last_hidden_state=hidden)
        with stub_module(self.model, self.anatomy.decoder, lambda: output):
            return self.model(**inputs, use_cache=False).logits.squeeze(0)


def _full_mask(ids: Tensor) -> Tensor:
    """Build a mask of ones for flash attention. Right padding is never attended to anyway."""
    return attention_mask([ids.shape[1]] * len(ids), ids.device)


def _encoder_inputs(states: Any, mask: Tensor | None) -> dict[str, Any]:
    return {"encoder_outputs": BaseModelOutput(last_hidden_state=states), "attention_mask": mask}
