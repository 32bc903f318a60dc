"""Faster operations in place of a model's own, with the same weights and the same results."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from onetrunk.model.fast_paths.chunked_head import OutputLayer
from onetrunk.model.footprint.tracing import is_hollow


def use_fast_kernels(model: Any) -> None:
    for path, module in list(model.named_modules()):
        # These spell out the tanh approximation in eight operations, and keep five for backward.
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            model.set_submodule(path, nn.GELU(approximate="tanh"))
        if path.endswith("relative_attention_bias") and type(module) is nn.Embedding:
            module.__class__ = _HeadsFirst
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and not is_hollow(model):
        head.__class__ = OutputLayer


class _HeadsFirst(nn.Embedding):
    """T5's position bias, stored as attention reads it. Otherwise every layer transposes a copy."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).movedim(-1, 0).contiguous().movedim(0, -1)
