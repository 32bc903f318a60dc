"""The layers of a cache that is allocated once."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicLayer,
)

from onetrunk.indices import on_device
from onetrunk.model.shared_keys import Groups, Shared


class RowChange(NamedTuple):
    """Another choice of rows, and the moves that make it in place."""

    kept: Tensor
    holes: Tensor
    fillers: Tensor

    @classmethod
    def keeping(cls, rows: list[int], device: torch.device) -> Self:
        holes = [at for at, row in enumerate(rows) if at != row]
        parts = (rows, holes, [rows[at] for at in holes])
        return cls(*(on_device(part, device) for part in parts))


class SizedLayer(DynamicLayer):
    """Holds `capacity` positions, or else what it is first given, and shows the filled part.

    Masked positions are still multiplied by their weight of 0, so those never written hold zeros.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, rows: int, capacity: int | None) -> None:
        super().__init__()
        self._rows = rows
        self._capacity = capacity
        self._buffers: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            # Rotated keys can be fp32 where the values are not, and attention rounds them too.
            allocate = value_states.new_zeros if self._capacity else value_states.new_empty
            self._buffers = [
                allocate(self._rows, new.shape[1], self._capacity or end, new.shape[3])
                for new in (key_states, value_states)
            ]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[: len(new)].narrow(2, start, end - start).copy_(new)
        return self._show(len(key_states), end)

    def apply(self, change: RowChange) -> None:
        filled = super().get_seq_length()
        for buffer in self._buffers:
            buffer[change.holes, :, :filled] = buffer[change.fillers, :, :filled]
        self._show(len(change.kept), filled)

    def static(self, cursor: Tensor) -> "SizedLayer":
        return _StaticLayer(self, cursor) if self.is_initialized else self

    def _show(self, rows: int, filled: int) -> tuple[Tensor, Tensor]:
        keys, values = (buffer[:rows, :, :filled] for buffer in self._buffers)
        self.keys, self.values = keys, values
        return keys, values


class _StaticLayer(SizedLayer):
    """Shows all of another layer's room, and takes one token at a place that the device holds."""

    is_compileable = True

    def __init__(self, layer: SizedLayer, cursor: Tensor) -> None:
        super().__init__(layer._rows, layer._capacity)
        self.lazy_initialization(layer.keys, layer.values)
        self._buffers = layer._buffers
        self._cursor = cursor
        self._show(len(layer.keys), self._buffers[0].shape[2])

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        for known, new in ((self.keys, key_states), (self.values, value_states)):
            known.index_copy_(2, self._cursor, new.to(known.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._cursor[0]

    def get_mask_sizes(self, *_args: Any) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class PromptLayer(DynamicLayer):
    """Holds each prompt once. That is all of cross-attention, whose keys models read directly."""

    keys: Any
    values: Any

    def __init__(self, prompts: SizedLayer, groups: Groups) -> None:
        super().__init__()
        self.lazy_initialization(prompts.keys, prompts.values)
        self._prompts = prompts
        self._show(groups)

    def regroup(self, prompt_change: RowChange, groups: Groups) -> None:
        self._prompts.apply(prompt_change)
        self._show(groups)

    def apply(self, change: RowChange) -> None:
        """Nothing here is a row's own."""

    def get_seq_length(self) -> Any:
        return self._prompts.get_seq_length()

    def _show(self, groups: Groups) -> None:
        self.keys = Shared(self._prompts.keys, None, groups)
        self.values = Shared(self._prompts.values, None, groups)


class SharingLayer(PromptLayer):
    """And for each row, what comes after its prompt."""

    def __init__(self, prompts: SizedLayer, groups: Groups, room: int) -> None:
        super().__init__(prompts, groups)
        self._own = SizedLayer(len(groups.prompts), room)
        self._own.update(prompts.keys[:, :, :0], prompts.values[:, :, :0])

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        keys, values = self._own.update(key_states, value_states)
        return self.keys._replace(own=keys), self.values._replace(own=values)

    def apply(self, change: RowChange) -> None:
        self._own.apply(change)

    def static(self, cursor: Tensor) -> Self:
        self._own, self.is_compileable = self._own.static(cursor), True
        return self

    def get_seq_length(self) -> Any:
        return super().get_seq_length() + self._own.get_seq_length()

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return super().get_seq_length() + self._own.get_mask_sizes(*args)[0], 0
