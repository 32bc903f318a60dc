"""Which rows are decoded together, and which slot of the cache each has. No tensors are here."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import ceil
from typing import Any, NamedTuple

from onetrunk.core.ops.batching import cached_tokens, compact, prompt_batches
from onetrunk.core.types import Ids

# Rows with shorter prompts get a cache of their own, if it would have so many times the slots.
_WORTH_A_NEW_CACHE = 1.5


class Wave(NamedTuple):
    """Rows that go through one cache. Those beyond its slots wait for others to end."""

    rows: list[int]
    slots: int
    prompt_slots: int = 0  # for prompts that are held once. With none, each row has a copy.
    sharers: int = 1  # the most rows that read one of those
    longest: int = 0  # if rows are added as it runs: the most tokens that one may come to have

    @property
    def refills(self) -> bool:
        return len(self.rows) > self.slots or self.longest > 0


class Seat(NamedTuple):
    row: int
    slot: int
    prompt_slot: int | None  # where its prompt has to be stored, unless it is there already


def plan_waves(
    prompts: Sequence[Ids], new_tokens: int, budget: int, sharers: int, refills: bool
) -> Iterator[Wave]:
    """Divide rows among caches of at most `budget` tokens, the longest prompts first."""
    batches = deque(prompt_batches(prompts, new_tokens, budget, sharers))
    while batches:
        rows = batches.popleft()
        first, width = len(rows), len(prompts[rows[0]])
        # A prompt stays until its last row ends. Where that is cheap, twice as many get room.
        each = sharers if width > new_tokens else ceil(sharers / 2)
        size = partial(cached_tokens, prompt=width, response=new_tokens, sharers=each)
        slots = max(bisect_right(range(1, len(prompts)), budget, key=size), 1)
        while refills and batches and len(batches[0]) <= _WORTH_A_NEW_CACHE * max(slots, first):
            rows += batches.popleft()
        if len(rows) == first:
            yield whole_wave(prompts, rows, sharers)
        else:
            slots = min(slots, len(rows) - 1)  # as their prompts may not all have room at once
            held = ceil(slots / each)
            yield Wave(rows, slots, held, sharers) if held < slots else Wave(rows, slots)


def whole_wave(prompts: Sequence[Ids], rows: list[int], sharers: int) -> Wave:
    """Make a wave in which every row has a slot from the start."""
    held = len(set(_find_origins(prompts, rows, sharers).values()))
    return Wave(rows, len(rows), held, sharers) if held < len(rows) else Wave(rows, len(rows))


def _find_origins(prompts: Sequence[Ids], rows: list[int], sharers: int) -> dict[int, int]:
    """Map each row to the first of the `sharers` rows that have one copy of its prompt."""
    firsts: dict[tuple[tuple[int, ...], int], int] = {}
    seen: Counter[tuple[int, ...]] = Counter()
    origins = {}
    for row in rows:
        prompt = tuple(prompts[row])
        origins[row] = firsts.setdefault((prompt, seen[prompt] // sharers), row)
        seen[prompt] += 1
    return origins


class Slots:
    """Seats a wave's rows in their order, each as soon as there is room for it and its prompt."""

    def __init__(self, prompts: Sequence[Ids], wave: Wave) -> None:
        self.waiting = deque(wave.rows)
        self.rows: list[int | None] = [None] * wave.slots  # of the slots that passes run on
        self.prompts: list[int | None] = [None] * wave.prompt_slots  # by their origins
        self._wave = wave
        self._origins = _find_origins(prompts, wave.rows, wave.sharers)
        self._readers: Counter[int] = Counter()

    @property
    def live(self) -> dict[int, int]:
        """The row in each slot that has one."""
        return {slot: row for slot, row in enumerate(self.rows) if row is not None}

    @property
    def prompt_slots(self) -> list[int | None]:
        """For each slot, where its row's shared prompt is."""
        places = {origin: at for at, origin in enumerate(self.prompts)}
        return [None if row is None else places[self._origins[row]] for row in self.rows]

    @property
    def can_seat(self) -> bool:
        if not self.waiting or self._readers.total() == self._wave.slots:
            return False
        is_held = self._origins[self.waiting[0]] in self._readers
        return is_held or not 0 < self._wave.prompt_slots <= len(self._readers)

    def add(self, rows: Iterable[int], rank: Callable[[int], Any]) -> None:
        """Let more rows wait, each with a prompt of its own, and sort all that wait."""
        self._origins |= (new := {row: row for row in rows})
        self.waiting = deque(sorted([*self.waiting, *new], key=rank))

    def seat(self) -> Seat:
        row = self.waiting.popleft()
        origin = self._origins[row]
        is_new = self._wave.prompt_slots and origin not in self._readers
        self._readers[origin] += 1
        return Seat(row, _fill(self.rows, row), _fill(self.prompts, origin) if is_new else None)

    def release(self, slot: int) -> None:
        row, self.rows[slot] = self.rows[slot], None
        assert row is not None
        origin = self._origins[row]
        self._readers[origin] -= 1
        if not self._readers[origin]:
            del self._readers[origin]
            self.prompts = [None if held == origin else held for held in self.prompts]

    def keep(self, slots: list[int]) -> list[int]:
        """Keep these slots' rows, which may repeat, and return the prompt slots that stay."""
        self.rows = [self.rows[slot] for slot in slots]
        self._readers = Counter(self._origins[row] for row in self.live.values())
        kept = compact([origin in self._readers for origin in self.prompts])
        self.prompts = [self.prompts[at] for at in kept]
        return kept


def _fill(places: list[int | None], value: int) -> int:
    """Put the value in the first free place, or else in a new one, and return that place."""
    if None not in places:
        places.append(None)
    places[at := places.index(None)] = value
    return at
