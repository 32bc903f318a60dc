"""Changes to a model's own modules that keep its weights and its results."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from onetrunk.model.footprint.tracing import is_hollow
from onetrunk.model.loading.vocabulary import plain_layer
from onetrunk.model.patches.output_layer import OutputLayer
from onetrunk.model.patches.undo import patch


def disable_dropout(model: nn.Module) -> None:
    """Switch dropout off by rate as well as by mode, since engines and users call `train()`."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            patch(module, "p", 0.0)
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
                patch(module, name, 0.0)


def use_fast_modules(model: Any) -> None:
    for parent in list(model.modules()):
        for name, module in list(parent.named_children()):
            # These spell the tanh approximation out in eight operations, and keep five results.
            if isinstance(module, NewGELUActivation | FastGELUActivation):
                patch(parent, name, nn.GELU(approximate="tanh"))
            if name.endswith("relative_attention_bias") and type(module) is nn.Embedding:
                patch(module, "__class__", _HeadsFirst)
    head = model.get_output_embeddings()
    if type(head := head and plain_layer(head)) is nn.Linear and not is_hollow(model):
        patch(head, "__class__", OutputLayer)


def keep_differentiable(model: nn.Module) -> None:
    """Stop 4-bit layers from repacking themselves for inference alone, as they do on some CPUs."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            patch(module, "support_avx512bf16_for_cpu", False)


class _HeadsFirst(nn.Embedding):
    """T5's position bias, stored as attention reads it. Otherwise every layer transposes a copy."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).movedim(-1, 0).contiguous().movedim(0, -1)
