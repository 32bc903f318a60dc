"""Faster operations in place of a model's own, with the same weights and the same results."""

from typing import Any

from torch import nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from onetrunk.model.output_layer import OutputLayer
from onetrunk.model.tracing import is_hollow


def use_fast_kernels(model: Any) -> None:
    for path, module in list(model.named_modules()):
        # These spell out the tanh approximation in eight operations, and keep five for backward.
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            model.set_submodule(path, nn.GELU(approximate="tanh"))
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and not is_hollow(model):
        head.__class__ = OutputLayer
