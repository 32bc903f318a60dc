"""Gradients of the vocabulary's size, added straight to their sum and never built for one pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onetrunk.model.fast_paths.chunked_head import OutputLayer
from onetrunk.model.network.root import Root


class InPlaceSums:
    def __init__(self, network: Root) -> None:
        vocabulary = getattr(network.model.get_input_embeddings(), "num_embeddings", None)
        self._tables = [
            module
            for module in network.modules()
            if isinstance(module, nn.Embedding)
            and module.num_embeddings == vocabulary
            and module.weight.requires_grad
        ]
        self._layers = [module for module in network.modules() if isinstance(module, OutputLayer)]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A lookup's is then added row by row, and an output layer's by the product itself."""
        with ExitStack() as changes:

            def change(module: nn.Module, name: str, value: Any) -> None:
                changes.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)

            for layer in self._layers:
                change(layer, "sums_in_place", True)
            for table in self._tables:
                if table.weight.grad is None:  # a sum of sparse ones would grow with the batch
                    table.weight.grad = torch.zeros_like(table.weight)
                change(table, "sparse", True)
                if table.padding_idx is not None:
                    # Torch would pick out the other rows, and wait for the device to count them.
                    hook = partial(_without_gradient_at, table.padding_idx)
                    changes.enter_context(table.register_forward_hook(hook))
                    change(table, "padding_idx", None)
            yield


def _without_gradient_at(token: int, _table: nn.Module, inputs: Any, rows: Tensor) -> Tensor:
    return rows.where(inputs[0][..., None] != token, rows.detach())
