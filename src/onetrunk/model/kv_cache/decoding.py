"""Decoding a wave of rows one token at a time. A waiting row takes the slot of one that ends."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from math import ceil
from typing import Any

import torch
from torch import Tensor

from onetrunk.core.ops.batching import compact, pad, token_batches
from onetrunk.core.ops.transfer import on_device, take_rows
from onetrunk.core.types import FrozenStates, Ids
from onetrunk.model.kv_cache.cache import Caching, Copies, Layout, SlotCache, Store, has_slots
from onetrunk.model.kv_cache.prefill import (
    LEAST_COLUMNS,
    Past,
    Prefill,
    Reader,
    Window,
    encode,
    read_window,
)
from onetrunk.model.kv_cache.shared_keys import Groups
from onetrunk.model.kv_cache.slots import Seat, Slots, Wave
from onetrunk.model.network.language_model import Encoded, LanguageModel, States
from onetrunk.model.patches.libraries import accepting_shared_keys, building_own_masks

# Under graphs, attention widens in at most so many stages, each of at least so many columns.
_STAGES, _STAGE_COLUMNS = 8, 256

# The rows of the table that describes each slot on the device.
_ROW, _TOKEN, _POSITION, _PROMPT_LENGTH, _START = range(5)


class Decoding:
    """The rows that a policy and its twins are decoding.

    Between steps, the host can `admit`, `release` and `keep` rows, and then calls `prepare`. A step
    is `next_states` and `append`. It changes only tensors, in place, so a graph can replay it.
    With `record`, frozen work is kept for later.
    """

    def __init__(
        self,
        models: Sequence[LanguageModel],
        prompts: Sequence[Ids],
        wave: Wave,
        new_tokens: int,
        pass_tokens: int,
        record: bool = False,
        static: bool = False,
    ) -> None:
        self.models = models
        self._policy, self._device = models[0], models[0].device
        self._prompts, self._wave = prompts, wave
        self._pass_tokens, self._record = pass_tokens, record
        if (static or wave.refills) and not has_slots(self._policy.model.config):
            raise TypeError("a layer of this model keeps a state of its own kind")
        self.slots = Slots(prompts, wave)
        self._prefill: Prefill | None = None  # it stays while some of its rows wait
        self._pasts: dict[int, Past] = {}  # of the rows that wait
        self._caches: list[SlotCache] = []
        self._drawn = [0] * wave.slots
        self._table = on_device(
            [[len(prompts)] * wave.slots, *[[0] * wave.slots] * 4], self._device
        )

        longest = max((prompts[row] for row in wave.rows), key=len, default=[0] * wave.longest)
        has_encoder = self._policy.anatomy.encoder is not None
        width = max(len(self._policy.context(longest)) - 1, 0 if has_encoder else LEAST_COLUMNS)
        sizes = wave.slots, wave.prompt_slots, width, len(longest) * has_encoder, new_tokens
        self._layout = Layout(*sizes, static, self.positions, self.positions)
        self._blocks = Store(wave.slots, width + new_tokens)  # the frozen ones' output
        self._encoder_states: dict[int, Tensor] = {}
        self._blank: Tensor | None = None  # stands for an encoder state

    @property
    def rows(self) -> Tensor:
        """Each slot's row. An idle slot has the one after the last."""
        return self._table[_ROW, : len(self.slots.rows)]

    @property
    def positions(self) -> Tensor:
        """The place in the response of each slot's next token."""
        return self._table[_POSITION, : len(self.slots.rows)]

    @property
    def steps_left(self) -> int:
        """The steps until some row reaches the length limit."""
        return self._layout.new_tokens - max(self._drawn[slot] for slot in self.slots.live)

    def add(self, pasts: Mapping[int, Past | None]) -> None:
        """Let these rows wait too. Those that have a past go first, since it takes room."""
        if not pasts:
            return
        self._pasts |= {row: past for row, past in pasts.items() if past}
        self.slots.add(pasts, lambda row: (row not in self._pasts, -len(self._prompts[row])))
        if not self._is_next_read():
            self._prefill = None

    def copy_past(self, slot: int, length: int) -> Past | None:
        """Copy what the cache has of a row whose response has this length, for its next turn."""
        read, width = len(self._prompts[self.slots.live[slot]]) - 1, self._layout.prompt_width
        copies = [cache.copy(slot, slice(width - read, width + length)) for cache in self._caches]
        return None if None in copies else Past(read + length, list(filter(None, copies)))

    def admit(self) -> None:
        """Give slots to the rows that wait. This reads their prompts, so it belongs in a pass."""
        while self.slots.can_seat:
            if self._prefill is None and (rows := self._choose_rows()):
                prompts, new_tokens = [self._prompts[row] for row in rows], self._layout.new_tokens
                pasts = [self._pasts[row] for row in rows if row in self._pasts]
                self._prefill = Prefill(self.models, prompts, new_tokens, self._pass_tokens, pasts)
            seats = [self.slots.seat()]
            while self.slots.can_seat and self._is_next_read():
                seats.append(self.slots.seat())
            self._start(seats)
            if not self._is_next_read():
                self._prefill = None
        self._regroup()

    def release(self, lengths: Mapping[int, int]) -> dict[int, FrozenStates]:
        """Free some slots, given with their responses' lengths. Return the rows' frozen states."""
        live, frozen = self.slots.live, {}
        for slot, length in lengths.items():
            frozen[live[slot]] = self._copy_frozen_states(slot, live[slot], length)
            self.slots.release(slot)
        self.rows.index_fill_(0, on_device(list(lengths), self._device), len(self._prompts))
        return frozen

    def drop_idle(self) -> None:
        self.keep(compact([row is not None for row in self.slots.rows]))

    def keep(self, slots: list[int]) -> None:
        """Keep these slots, in this order. One may come twice if the batch does not grow."""
        before, prompts = self.slots.rows, self._prompts
        moves = {at: slot for at, slot in enumerate(slots) if at != slot}
        prompt_moves = {at: held for at, held in enumerate(self.slots.keep(slots)) if at != held}
        if not self._wave.prompt_slots:  # the beams of a prompt change places all the time
            texts = [None if row is None else prompts[row] for row in before]
            prompt_moves = {at: slot for at, slot in moves.items() if texts[at] is not texts[slot]}
        kept, copies = on_device(slots, self._device), Copies.of(moves, self._device)
        prompt_copies = Copies.of(prompt_moves, self._device)
        for cache in self._caches:
            cache.keep(kept, copies, prompt_copies)
        self._blocks.move(copies, self._layout.end)
        self._table[:, : len(slots)] = self._table[:, kept]
        self._drawn[: len(slots)] = [self._drawn[slot] for slot in slots]
        self._regroup()

    def prepare(self, steps: int) -> Hashable:
        """Make room for so many steps. What is returned changes only if their shapes do."""
        layout, live = self._layout, self.slots.live
        drawn = [self._drawn[slot] for slot in live]
        layout.first = layout.offset = layout.prompt_width + min(drawn)
        end = layout.prompt_width + max(drawn) + steps
        start = 0
        if self._wave.longest:  # its prompts end at a column that most of them are far from needing
            start = layout.prompt_width + 1 - max(len(self._prompts[row]) for row in live.values())
        if layout.is_static:
            capacity = layout.prompt_width + layout.new_tokens
            stage = _STAGE_COLUMNS * ceil(capacity / (_STAGES * _STAGE_COLUMNS))
            end = max(min(stage * ceil(end / stage), capacity), layout.end)
            start = min(start // stage * stage, layout.start if layout.end else start)
        layout.start, layout.end = start, end
        for slot in live:
            self._drawn[slot] += steps
        return len(self.slots.rows), len(self.slots.prompts), start, end

    def next_states(self) -> list[States]:
        """Compute the states that predict each slot's next token, for the policy and each twin."""
        layout, table = self._layout, self._table[:, : len(self.slots.rows), None]
        layout.positions, layout.columns = self.positions, self.positions + layout.prompt_width
        if self._wave.refills or layout.is_static:
            layout.offset = layout.columns if self._wave.refills else layout.columns[0]
        columns, current = torch.arange(layout.end, device=self._device), layout.columns[:, None]
        mask = ((columns >= table[_START]) & (columns <= current)).long()
        totals = table[_PROMPT_LENGTH, :, 0] + layout.new_tokens
        positions = current - table[_START]
        if self._wave.longest:  # a row that has ended runs on, and the context may end there
            positions = positions.clamp(max=self._wave.longest - 1)
        window = Window(table[_TOKEN], mask, positions, totals)
        encoded = self._stand_in_for_encoder(table[_PROMPT_LENGTH])
        readers = zip(self.models, self._caches, strict=True)
        with ExitStack() as changes:
            if self._wave.prompt_slots:
                changes.enter_context(accepting_shared_keys())
            if self._wave.refills:
                changes.enter_context(building_own_masks(_mask_by_row))
            states, hidden = read_window([Reader(m, encoded, c.cache) for m, c in readers], window)
        if self._record and hidden is not None:
            self._blocks.write([hidden[:, None]], layout.columns)
        return [own[:, 0] for own in states]

    def append(self, tokens: Tensor) -> None:
        self._table[_TOKEN, : len(tokens)] = tokens
        # Idle slots run on. Beyond what is read, a window would hold nothing and give NaN.
        last = min(self._layout.new_tokens - 1, self._layout.end - self._layout.prompt_width)
        self.positions.add_(1).clamp_(max=last)

    def _choose_rows(self) -> list[int]:
        """Choose the next row, and as many with other prompts after it as fill the pass."""
        distinct: dict[tuple[int, ...], int] = {}
        has_past = self.slots.waiting[0] in self._pasts
        for row in self.slots.waiting:
            is_full = len(distinct) * self._wave.sharers >= self._wave.slots
            if is_full or (row in self._pasts) != has_past:
                break
            distinct.setdefault(tuple(self._prompts[row]), row)
        rows = list(distinct.values())
        if has_slots(self._policy.model.config):  # otherwise its rows come in all at once
            batches = token_batches(list(map(len, distinct)), self._pass_tokens)
            rows = [rows[at] for batch in batches if 0 in batch for at in batch]
        return rows

    def _is_next_read(self) -> bool:
        waiting, read = self.slots.waiting, self._prefill.places if self._prefill else {}
        return bool(waiting) and tuple(self._prompts[waiting[0]]) in read

    def _start(self, seats: list[Seat]) -> None:
        described = []
        for row, slot, _ in seats:
            prompt, self._drawn[slot] = self._prompts[row], 0
            self._pasts.pop(row, None)
            context = self._policy.context(prompt)
            start = self._layout.prompt_width + 1 - len(context)
            described.append([row, context[-1], 0, len(prompt), start])
        slots = on_device([seat.slot for seat in seats], self._device)
        self._table[:, slots] = on_device(described, self._device).T
        if not self._layout.is_static:  # rows may be moved before the next `prepare`
            self._layout.start = min(self._layout.start, *(own[_START] for own in described))
        if self._prefill is not None:
            self._copy_prompts(self._prefill, seats)

    def _copy_prompts(self, prefill: Prefill, seats: list[Seat]) -> None:
        places = {seat: prefill.places[tuple(self._prompts[seat.row])] for seat in seats}
        slots = prompts = Copies.of({seat.slot: at for seat, at in places.items()}, self._device)
        if self._wave.prompt_slots:
            new = {s.prompt_slot: at for s, at in places.items() if s.prompt_slot is not None}
            prompts = Copies.of(new, self._device)
        config = self._policy.model.config
        self._caches = self._caches or [
            SlotCache(reader.cache, self._layout, config) for reader in prefill.readers
        ]
        for own, reader in zip(self._caches, prefill.readers, strict=True):
            own.put(reader.cache, slots, prompts, len(self.slots.rows))
        if self._record and prefill.frozen is not None:
            self._blocks.put([prefill.frozen[:, None]], slots, self._layout.prompt_width)
        if (encoded := prefill.readers[0].encoded) is not None:
            self._blank = torch.zeros_like(encoded.states[0, 0])
            if self._record and self._policy.fast_paths.frozen_encoder:
                for (row, _, _), at in places.items():
                    self._encoder_states[row] = encoded.states[at, : len(self._prompts[row])]

    def _regroup(self) -> None:
        if self._wave.prompt_slots:
            size = self._wave.sharers if self._layout.is_static else None
            groups = Groups.of(self.slots.prompt_slots, self._device, len(self.slots.prompts), size)
            self._layout.groups = groups.written_into(self._layout.groups)

    def _stand_in_for_encoder(self, lengths: Tensor) -> Encoded | None:
        """With their keys and values in the cache, only the shape of the states is read."""
        if self._blank is None:
            return None
        width = self._layout.encoder_width
        mask = (torch.arange(width, device=self._device) < lengths).long()
        return Encoded(self._blank.expand(len(lengths), width, -1), mask)

    def _copy_frozen_states(self, slot: int, row: int, length: int) -> FrozenStates:
        width, blocks = self._layout.prompt_width, None
        if self._blocks.tensors:
            start = width + 1 - len(self._policy.context(self._prompts[row]))
            blocks = self._blocks.tensors[0][slot, 0, start : width + length].clone()
        return FrozenStates(self._encoder_states.pop(row, None), blocks)


def _mask_by_row(build: Callable[..., Any], q_offset: Any = 0, **options: Any) -> Any:
    """Have transformers build a mask, windows included, for rows at different positions."""
    if not (isinstance(q_offset, Tensor) and q_offset.ndim):
        return build(q_offset=q_offset, **options)
    sees = options["mask_function"]
    options["mask_function"] = lambda row, head, query, key: sees(row, head, q_offset[row], key)
    return build(q_offset=0, **options | {"allow_is_causal_skip": False})


class UncachedDecoding(Decoding):
    """For a model whose cache is not exact: each step reads the whole rows again."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._responses: list[Ids] = [[] for _ in self.slots.rows]
        self._encoded: list[Encoded] = []

    def keep(self, slots: list[int]) -> None:
        super().keep(slots)
        self._responses = [list(self._responses[slot]) for slot in slots]
        self._encoded = [
            Encoded(*(take_rows(part, slots) for part in own)) for own in self._encoded
        ]

    def next_states(self) -> list[States]:
        prompts = [self._prompts[row] for row in self.slots.live.values()]
        if self._policy.anatomy.encoder and not self._encoded:
            self._encoded = [encode(model, prompts, self._pass_tokens) for model in self.models]
        texts = zip(map(self._policy.context, prompts), self._responses, strict=True)
        ids, mask = pad([context + response for context, response in texts], self._device)
        last = torch.arange(len(ids), device=self._device), mask.sum(-1) - 1
        totals = on_device([len(p) + self._layout.new_tokens for p in prompts], self._device)
        states = []
        for model, encoded in zip_longest(self.models, self._encoded):
            with model.long_rope.by_row(totals):
                every = model.decode(ids, torch.ones_like(ids), encoded, use_cache=False)
            states.append(every[last])
        return states

    def append(self, tokens: Tensor) -> None:
        super().append(tokens)
        for response, token in zip(self._responses, tokens.tolist(), strict=True):
            response.append(token)

    def _choose_rows(self) -> list[int]:
        return []


def decoding_class(model: LanguageModel) -> type[Decoding]:
    return Decoding if model.fast_paths.kv_cache else UncachedDecoding


def can_refill(model: Any, caching: Caching) -> bool:
    """Return whether the model takes each row's position, and leaves its masks to transformers."""
    has_plain_masks = getattr(model, "_can_compile_fullgraph", False)
    return caching.takes_positions and has_plain_masks and has_slots(model.config)
