"""Changes to a model's own modules that keep its weights and its results."""

from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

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
            if _is_plain_lora(module):
                kind: Any = type(module)
                patch(module, "__class__", _with_fused_sum(kind))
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
        if input.is_cpu:  # where this takes a ninth of the time, with its backward pass
            heads = self.weight.T.contiguous().index_select(1, input.flatten())
            return heads.unflatten(1, input.shape).movedim(0, -1)
        return super().forward(input).movedim(-1, 0).contiguous().movedim(0, -1)


def _is_plain_lora(module: Any) -> bool:
    """Recognise peft's linear layer with one trainable adapter, and no variant such as DoRA."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    weights = list(module.lora_B.parameters())
    is_plain = type(module.base_layer) in (nn.Linear, Conv1D) and not module.lora_variant
    return is_plain and len(weights) == 1 and weights[0].requires_grad


@cache
def _with_fused_sum(kind: Any) -> type:
    """Subclass peft's layer, which takes seconds to import, to scale and add within the product.

    That saves two tensors of the output's size, and a third in the backward pass.
    """

    class FusedLora(kind):  # type: ignore[misc]
        def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            ((name, up), *others), base = self.lora_B.items(), self.base_layer
            is_off = self.disable_adapters or self.merged or name not in self.active_adapters
            if is_off or others or args or kwargs:
                return super().forward(x, *args, **kwargs)
            rows, down = x.flatten(0, -2), self.lora_A[name]
            output = base(rows)
            low = down(self._cast_input_dtype(rows, down.weight.dtype)).to(output.dtype)
            # Conv1D returns a view, which autograd would copy twice if it changed.
            add = output.addmm if isinstance(base, Conv1D) else output.addmm_
            output = add(low, up.weight.to(output.dtype).T, alpha=self.scaling[name])
            return output.unflatten(0, x.shape[:-1])

    FusedLora.__qualname__ = FusedLora.__name__
    return FusedLora


def __getattr__(name: str) -> type:
    """Let pickle find that class."""
    if name != "FusedLora":
        raise AttributeError(name)
    from peft.tuners.lora import Linear

    return _with_fused_sum(Linear)
