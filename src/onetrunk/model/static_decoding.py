"""Decoding whose steps can be replayed as a CUDA graph."""

import torch.nn.functional as F
from torch import Tensor

from onetrunk.indices import on_device
from onetrunk.model.cache import make_static
from onetrunk.model.decoding import Decoding, Window
from onetrunk.model.language_model import States


class StaticDecoding(Decoding):
    """After the prompts, each step has the same shapes and changes the same tensors in place.

    That holds from one `keep_rows` to the next.
    """

    _is_static = True
    _cursors: Tensor | None = None  # the last token's column, and its place in a row's own cache

    def append(self, tokens: Tensor) -> None:
        if self._cursors is None:
            self._cursors = self._fix_shapes()
        self._cursors.add_(1)
        self._mask.index_fill_(1, self._cursors[:1], 1)
        self._ids.copy_(tokens[:, None])

    def _states(self) -> list[States]:
        if self._cursors is None:
            return super()._states()
        positions = self._mask.sum(-1, keepdim=True) - 1
        window = Window(self._ids, self._mask, positions, self._cursors[:1])
        return [own[:, -1] for own in self._read(window)]

    def _fix_shapes(self) -> Tensor:
        last = self._seen - 1
        cursors = on_device([last, -1 if self._shares_context else last], self._ids.device)
        self._ids = self._ids[:, -1:].clone()
        self._mask = F.pad(self._mask, (0, self._capacity - self._seen))
        for reader in self._readers:
            assert reader.cache is not None
            make_static(reader.cache, cursors[1:])
            if reader.encoded is not None:  # as a plain tensor, which every tracer takes
                reader.encoded = reader.encoded._replace(mask=reader.encoded.mask.clone())
        return cursors
