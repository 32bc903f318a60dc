"""The rows of the embedding and the head: adding some, and finding those that never trained."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from onetrunk.core.errors import UsageError

_MEDIA = ("image", "audio", "video")
_ROWS_AT_ONCE = 8192
_FADED = 0.1  # of the median row's length: weight decay alone has acted on it
_ALIKE = 0.2  # of its own length from another row: it has only been pushed away, with others


def plain_layer(layer: Any) -> Any:
    """Return the layer that holds the weight, from inside any of peft's wrappers."""
    if "modules_to_save" in layer._modules:
        return layer.modules_to_save[layer.active_adapters[0]]
    layer = layer._modules.get("token_adapter", layer)
    return layer.get_base_layer() if "base_layer" in layer._modules else layer


def is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    embedding = plain_layer(model.get_input_embeddings())
    return head is not None and plain_layer(head).weight is embedding.weight


class Vocabulary:
    """The rows of a model's embedding: those that are stored, and those for added tokens."""

    def __init__(self, tokenizer: Any, stored_rows: int, fixed_rows: int | None) -> None:
        """`fixed_rows` is the size of a table that cannot grow, such as an adapter's."""
        self.stored_rows = stored_rows
        self.rows = fixed_rows or count_needed_rows(tokenizer, stored_rows)
        self._tokenizer = tokenizer
        self._fixed_rows = fixed_rows
        self._markers: list[int] = []

    def add_markers(self, markers: list[str]) -> bool:
        """Make each a special token. Return whether the model can have rows for them."""
        self._tokenizer.add_tokens(markers, special_tokens=True)
        self._markers += self._tokenizer.convert_tokens_to_ids(markers)
        self.rows = self._fixed_rows or count_needed_rows(self._tokenizer, self.stored_rows)
        return max(self._markers) < self.rows

    def find_new_ids(self, load_own_tokenizer: Callable[[], Any] | None) -> list[int]:
        """Find the tokens in rows that the table grows by, or that its own tokenizer left spare."""
        new = {*self._markers, *(() if self._fixed_rows else range(self.stored_rows, self.rows))}
        if load_own_tokenizer is not None:
            with suppress(UsageError):  # the model was saved without one
                known = set(load_own_tokenizer().get_vocab().values())
                new |= self._tokenizer.added_tokens_decoder.keys() - known
        return sorted(token for token in new if token < self.rows)

    def resize(self, model: Any) -> None:
        if self.rows != self.stored_rows:
            resize_vocabulary(model, self.rows)


def count_needed_rows(tokenizer: Any, rows: int) -> int:
    """Count the rows that the tokens added to a tokenizer need, if the model has `rows`."""
    beyond = set(range(rows, len(tokenizer)))
    if not beyond <= tokenizer.added_tokens_decoder.keys():  # it is another model's tokenizer
        return rows
    # A text model may share its tokenizer with a larger one that sees images.
    placeholders = {getattr(tokenizer, f"{kind}_token_id", None) for kind in _MEDIA}
    return len(tokenizer) if beyond - placeholders else rows


@torch.no_grad()
def resize_vocabulary(model: Any, rows: int) -> None:
    """Give the embedding and the head so many rows. New ones are the mean of the others."""
    if model.get_input_embeddings().weight.shape[0] == rows:
        return
    was_tied = is_tied(model)
    before = {name: w.data for name, w in model.named_parameters(remove_duplicate=False)}
    model.resize_token_embeddings(rows, mean_resizing=False)
    if is_tied(model) and not was_tied:  # a later T5, whose config alone ties them
        untie_head(model)
    for name, weight in model.named_parameters():
        if len(old := before[name]) != len(weight) and not weight.is_meta:
            weight[: len(old)] = old[:rows]
            weight[len(old) :] = _sum_rows(old) / len(old)


def untie_head(model: Any) -> None:
    head = plain_layer(model.get_output_embeddings())
    head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)


@torch.no_grad()
def find_untrained(model: Any, ids: Iterable[int]) -> list[int]:
    """Find the tokens whose row in the embedding or the head was never trained."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = {plain_layer(layer).weight for layer in layers if layer is not None}
    return [token for token in ids if any(_is_untrained(table, token) for table in tables)]


def _is_untrained(table: Tensor, token: int) -> bool:
    row, parts = table[token].float(), table.split(_ROWS_AT_ONCE)
    lengths = torch.cat([part.float().norm(dim=1) for part in parts])
    distances = torch.cat([(part.float() - row).norm(dim=1) for part in parts])
    distances[token] = torch.inf
    length = lengths[token]
    return bool(length < _FADED * lengths.median() or distances.min() <= _ALIKE * length)


def _sum_rows(table: Tensor) -> Tensor:
    return torch.stack([part.float().sum(0) for part in table.split(_ROWS_AT_ONCE)]).sum(0)
