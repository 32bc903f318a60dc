"""What is kept of each draw, for all of a step's sequences."""

from collections.abc import Callable

from torch import Tensor

from onetrunk.indices import picked
from onetrunk.types import Ids, Mask


class Tape:
    """The device writes it, and the host reads the tokens when it wants to know who has ended."""

    def __init__(self, rows: int, slots: int, has_ended: Callable[[Ids], bool]) -> None:
        self.responses: list[Ids] = [[] for _ in range(rows)]
        self.finished = [False] * rows
        self._columns: dict[str, Tensor] = {}
        self._shape = (rows, slots)
        self._has_ended = has_ended

    def write(self, rows: Tensor, position: Tensor, facts: dict[str, Tensor]) -> None:
        for name, values in facts.items():
            if name not in self._columns:
                self._columns[name] = values.new_zeros(*self._shape, *values.shape[1:])
            self._columns[name][rows, position] = values

    def read(self, rows: list[int], slots: slice) -> list[bool]:
        """Adds these slots' tokens to the responses. Returns whether each row goes on."""
        drawn = picked(self._columns["tokens"][:, slots], rows).tolist()
        for row, tokens in zip(rows, drawn, strict=True):
            for token in tokens:
                if not self.finished[row]:
                    self.responses[row].append(token)
                    self.finished[row] = self._has_ended(self.responses[row])
        return [not self.finished[row] for row in rows]

    def columns(self, mask: Mask) -> dict[str, Tensor]:
        """With zeros for what was drawn after a response's end."""
        columns = {name: column[:, : mask.shape[1]] for name, column in self._columns.items()}
        for column in columns.values():
            column.masked_fill_(~mask.view(*mask.shape, *[1] * (column.ndim - 2)), 0)
        return columns
