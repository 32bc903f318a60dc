"""Token ids in flat arrays."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import pairwise
from typing import IO, Self

import numpy as np

from onetrunk.core.types import Example, Extent, Text

Encoded = tuple[Example, set[str]]  # what a row became, which may be nothing, and notes on it

_HELD_IDS = 2**18


@dataclass(frozen=True)
class TokenTable:
    ids: np.ndarray  # every part of every text, end to end
    part_edges: np.ndarray  # offsets into `ids`
    largest_ids: np.ndarray  # of each part
    example_edges: np.ndarray  # offsets into `part_edges`
    row_indices: np.ndarray  # the row that each example came from
    notes: Mapping[str, int]

    @classmethod
    def of(cls, encoded: Iterable[Encoded]) -> Self:
        memory = BytesIO()
        table = cls.streamed(encoded, memory)
        return replace(table, ids=np.frombuffer(memory.getbuffer(), np.int32))

    @classmethod
    def streamed(cls, encoded: Iterable[Encoded], file: IO[bytes]) -> Self:
        """A table without its ids, which go to the file as they come."""
        ids, largest, rows = array("i"), array("i"), array("q")
        part_edges, example_edges = array("q", [0]), array("q", [0])
        notes: Counter[str] = Counter()
        for row, (example, noted) in enumerate(encoded):
            for note in noted:
                notes[note] += 1
            for text in example:
                for part in text:
                    ids.fromlist(part)
                    part_edges.append(part_edges[-1] + len(part))
                    largest.append(max(part) if part else 0)
            if example:
                example_edges.append(len(largest))
                rows.append(row)
            if len(ids) >= _HELD_IDS:
                file.write(ids)
                del ids[:]
        file.write(ids)
        return cls(
            np.empty(0, np.int32),
            np.asarray(part_edges),
            np.asarray(largest),
            np.asarray(example_edges),
            np.asarray(rows),
            dict(notes),
        )

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: int) -> Example:
        edges = self.part_edges[self.example_edges[index] : self.example_edges[index + 1] + 1]
        parts = [self.ids[start:end].tolist() for start, end in pairwise(edges)]
        size = len(Text._fields)
        return [Text(*parts[at : at + size]) for at in range(0, len(parts), size)]

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @property
    def most_texts(self) -> int:
        """In one example."""
        return int(np.diff(self.example_edges).max()) // len(Text._fields)

    @property
    def extent(self) -> Extent:
        prompts, responses, _ = np.diff(self.part_edges).reshape(-1, len(Text._fields)).T
        totals = prompts + responses
        return Extent(*map(int, (prompts.max(), responses.max(), totals.max(), totals.min())))

    @property
    def extremes(self) -> list[int]:
        """The examples with the longest prompt, response and text, and with the largest ids."""
        if not self:
            return []
        size = len(Text._fields)
        prompts, responses, _ = np.diff(self.part_edges).reshape(-1, size).T
        measures = prompts, responses, prompts + responses, *self.largest_ids.reshape(-1, size).T
        first_parts = [size * int(measure.argmax()) for measure in measures]
        return sorted({int(at) - 1 for at in self.example_edges.searchsorted(first_parts, "right")})
