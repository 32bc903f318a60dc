"""A transformers model of either kind, as two halves: ids to states, and states to logits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from onetrunk.core.ops.batching import Pack, attention_mask, coordinates, pad
from onetrunk.core.ops.transfer import constant, on_device
from onetrunk.core.types import FrozenStates, Ids, Logits, Sequences
from onetrunk.model.kv_cache.prefixes import (
    Prefixes,
    build_continuation,
    continue_pack,
    prefix_length,
    record_as_read,
    record_prefixes,
)
from onetrunk.model.loading.trainable import trains
from onetrunk.model.network.anatomy import Anatomy
from onetrunk.model.patches.attention import attend_by_row, speed_up_attention
from onetrunk.model.patches.long_rope import LongRope
from onetrunk.model.patches.reroute import run_at, skip_blocks, stub_module

# The decoder's last hidden states. Where the head cannot run apart, its logits are appended.
States = Annotated[Tensor, "... D"]

WORTH_TRIMMING = 3 / 4  # the largest share of the positions for which picking them out pays
# On a single token, a recurrent layer would change its state in place and without a gradient.
_LEAST_RECURRENT_WIDTH = 2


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
    packing: bool = False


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
        with self._attending({}):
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
        options, lengths = self.anatomy.caching.options, list(map(prefix_length, prompts))
        spans = [slice(max(length, 1)) for length in lengths]
        if self.fast_paths.packing:
            rows = [prompt[span] for prompt, span in zip(prompts, spans, strict=True)]
            pack, ends = Pack(list(map(len, rows)), self.device), [[len(row) - 1] for row in rows]

            def run_packed(cache: Cache) -> Tensor:
                return self._read_pack(pack, rows, ends, self._frozen_rows(frozen, spans), cache)

            return record_as_read(prompts, self.depth, pack, run_packed)

        def run(ids: Tensor, mask: Tensor, known: Tensor | None, **given: Any) -> Tensor:
            width = ids.shape[1]
            unread = self.read_only_at([[width - 1]] * len(ids), width)  # some parts need one
            with self._above_frozen(known), unread:
                return self.decode(ids, mask, None, **given)

        def run_right_padded(rows: list[Ids], cache: Cache) -> Tensor:
            ids, _ = pad(rows, self.device)
            known = _pad_states(self._frozen_rows(frozen, spans), ids.shape[1])
            return run(ids, _full_mask(ids), known, **options(cache))

        def run_left_padded(cache: Cache) -> Tensor:
            """Padding after a prompt would change the state in which a recurrence ends."""
            rows = [[0] * _LEAST_RECURRENT_WIDTH, *(prompt[:-1] for prompt in prompts)]
            ids, mask = (part[1:] for part in pad(rows, self.device, "left"))
            known = self._frozen_rows(frozen, list(map(slice, lengths)))
            placed = options(cache, (mask.cumsum(-1) - 1).clamp(min=0))
            return run(ids, mask, _pad_states(known, ids.shape[1], "left"), **placed)

        if self.anatomy.is_recurrent:
            return record_as_read(prompts, self.depth, None, run_left_padded)
        return record_prefixes(prompts, self.depth, run_right_padded)

    def response_states(self, sequences: Sequences) -> States:
        """Compute the N hidden states that predict the scored response tokens."""
        prompts, frozen, encoded = sequences.prompts, sequences.frozen or [], None
        if self.anatomy.encoder is not None:
            encoded = self._encode_or_reuse(prompts, frozen)
        prefixes = self.prefixes if encoded is None else None
        starts = [prefix_length(prompt) if prefixes else 0 for prompt in prompts]
        contexts = [self.context(p)[start:] for p, start in zip(prompts, starts, strict=True)]
        inputs = [c + r[:-1] for c, r in zip(contexts, sequences.responses, strict=True)]
        columns = [
            [len(context) - 1 + slot for slot in slots]
            for context, slots in zip(contexts, sequences.slots, strict=True)
        ]
        known = self._frozen_rows(frozen, [slice(start, None) for start in starts])
        texts = zip(prompts, sequences.responses, strict=True)
        totals = [len(p) + max(len(r), self.response_limit) for p, r in texts]
        rope, lengths = self.long_rope, list(map(len, inputs))

        if packed := self._pack(prefixes, prompts, lengths):
            cache, pack = packed
            each = pack.ordered([[total] * n for total, n in zip(totals, lengths, strict=True)])
            by_token = rope.lengths(chain.from_iterable(each), self.device)
            with rope.by_row(None if by_token is None else by_token[None]):
                return self._read_pack(pack, inputs, columns, known, cache)

        if prefixes and self.anatomy.is_recurrent:
            inputs[0] += [0] * (_LEAST_RECURRENT_WIDTH - lengths[0])
        ids, _ = pad(inputs, self.device)
        mask, options = _full_mask(ids), {"use_cache": False}
        if prefixes:
            lengths = list(map(len, inputs))
            cache, mask, positions = build_continuation(prefixes, prompts, lengths, self.depth)
            options = self.anatomy.caching.options(cache, positions)
        trimming = self.read_only_at(columns, ids.shape[1])
        skipping = self._above_frozen(_pad_states(known, ids.shape[1]))
        with skipping, trimming, rope.by_row(rope.lengths(totals, self.device)):
            states = self.decode(ids, mask, encoded, **options)
        return states[coordinates(columns, self.device)]

    def _pack(
        self, prefixes: Prefixes | None, prompts: list[Ids], lengths: list[int]
    ) -> tuple[Cache | None, Pack] | None:
        """Pack rows of these lengths, unless the model cannot, or a plain batch has no padding."""
        if prefixes and prefixes.pack:
            return continue_pack(prefixes, prompts, lengths, self.depth)
        is_worth_it = self.fast_paths.packing and min(lengths) < max(lengths)
        return (None, Pack(lengths, self.device)) if is_worth_it else None

    def _read_pack(
        self,
        pack: Pack,
        rows: list[Ids],
        columns: list[list[int]],
        frozen: list[Tensor],
        cache: Cache | None,
    ) -> States:
        """Run the rows end to end as one sequence, and return the states at each one's columns."""
        options = {"use_cache": False} if cache is None else self.anatomy.caching.options(cache)
        seen = pack.tokens + (0 if cache is None else cache.get_seq_length())
        places = [pack.starts[row] + at for row, chosen in enumerate(columns) for at in chosen]
        firsts: dict[int, int] = {}
        for bucket in pack.buckets:
            first = min((at for row in bucket.rows for at in columns[row][:1]), default=0)
            firsts[bucket.width] = min(first, firsts.get(bucket.width, first))
        with (
            self._above_frozen(torch.cat(pack.ordered(frozen))[None] if frozen else None),
            self._read_only_at(places, pack.tokens, firsts),
            attend_by_row(map(self.model.get_submodule, self.anatomy.attentions), pack),
        ):
            ids, mask = pack.join(rows), attention_mask([seen], self.device)
            states = self.decode(ids, mask, None, position_ids=pack.positions, **options)
        return states.squeeze(0).index_select(0, on_device(places, self.device))

    def read_only_at(self, columns: list[list[int]], width: int) -> AbstractContextManager[None]:
        """Run the last block fully only at `columns`, and elsewhere just for keys and values."""
        places = [row * width + at for row, chosen in enumerate(columns) for at in chosen]
        first = min((chosen[0] for chosen in columns if chosen), default=0)
        return self._read_only_at(places, len(columns) * width, {width: first} if width > 1 else {})

    @contextmanager
    def _read_only_at(
        self, places: list[int], count: int, firsts: dict[int, int]
    ) -> Iterator[None]:
        """`firsts` has the first column that is read in the rows of each width."""
        trims = self.fast_paths.trimmed_last_block and 0 < len(places) <= WORTH_TRIMMING * count
        with ExitStack() as routes:
            if trims:
                parts = list(map(self.model.get_submodule, self.anatomy.positionwise))
                routes.enter_context(run_at(parts, on_device(places, self.device), count))
            if firsts:
                routes.enter_context(self._attending(firsts if trims else {}))
            yield

    def _attending(self, firsts: dict[int, int]) -> AbstractContextManager[None]:
        last_block = f"{self.anatomy.blocks}.{self.depth - 1}."
        return speed_up_attention(
            (self.model.get_submodule(path), firsts if path.startswith(last_block) else {})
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

    def _frozen_rows(self, frozen: list[FrozenStates], spans: list[slice]) -> list[Tensor]:
        """Return each row's cached output of the frozen blocks at these positions, if any."""
        rows = zip(frozen if self.fast_paths.frozen_blocks else (), spans, strict=False)
        return [states.blocks[span] for states, span in rows if states.blocks is not None]

    def _above_frozen(self, known: Tensor | None) -> AbstractContextManager[None]:
        """Skip the frozen blocks, if their output is known."""
        if known is None:
            return nullcontext()
        return skip_blocks(self.model, self.anatomy, self.fast_paths.frozen_blocks, known)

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


def _pad_states(rows: list[Tensor], width: int, side: str = "right") -> Tensor | None:
    if not rows:
        return None
    padded = pad_sequence(rows, batch_first=True, padding_side=side)
    more = width - padded.shape[1]
    return F.pad(padded, (0, 0, more, 0) if side == "left" else (0, 0, 0, more)) if more else padded


def _full_mask(ids: Tensor) -> Tensor:
    """Build a mask of ones for flash attention. Right padding is never attended to anyway."""
    return attention_mask([ids.shape[1]] * len(ids), ids.device)


def _encoder_inputs(states: Any, mask: Tensor | None) -> dict[str, Any]:
    return {"encoder_outputs": BaseModelOutput(last_hidden_state=states), "attention_mask": mask}
