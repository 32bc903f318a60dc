"""Decoding whose steps can be replayed as a CUDA graph."""

import torch.nn.functional as F
from torch import Tensor

from onetrunk.model.cache import make_static
from onetrunk.model.decoding import Decoding, Window
from onetrunk.model.language_model import States


class StaticDecoding(Decoding):
    """After the prompts, each step has the same shapes and changes the same tensors in place.

    That holds from one `keep_rows` to the next.
    """

    _is_static = True
    _cursor: Tensor | None = None  # the last token's column

    def append(self, tokens: Tensor) -> None:
        if self._cursor is None:
            self._cursor = self._fix_shapes()
        self._cursor.add_(1)
        self._mask.index_fill_(1, self._cursor, 1)
        self._ids.copy_(tokens[:, None])

    def _states(self) -> list[States]:
        if self._cursor is None:
            return super()._states()
        positions = self._mask.sum(-1, keepdim=True) - 1
        window = Window(self._ids, self._mask, positions, self._cursor)
        return [own[:, -1] for own in self._read(window)]

    def _fix_shapes(self) -> Tensor:
        cursor = self._ids.new_full([1], self._seen - 1)
        self._ids = self._ids[:, -1:].clone()
        self._mask = F.pad(self._mask, (0, self._capacity - self._seen))
        for reader in self._readers:
            assert reader.cache is not None
            make_static(reader.cache, cursor)
            if reader.encoded is not None:  # as a plain tensor, which every tracer takes
                reader.encoded = reader.encoded._replace(mask=reader.encoded.mask.clone())
        return cursor
