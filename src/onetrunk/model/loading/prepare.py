"""Preparing a loaded language model for training or inference."""

from typing import Any

from onetrunk.core.ops.precision import Numerics
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.trainable import (
    choose_trainable,
    has_adapter,
    require_usable_adapter,
    without_wrapper,
)
from onetrunk.model.network.anatomy import Anatomy, examine
from onetrunk.model.patches.library_kernels import checking_kernels
from onetrunk.model.patches.mixed_precision import mix_precision
from onetrunk.model.patches.modules import disable_dropout


def trains_all(training: ModelConfig | None) -> bool:
    return training is not None and training.way_of_training == "full"


def prepare_generator(
    loaded: Any, training: ModelConfig | None, numerics: Numerics
) -> tuple[Any, Anatomy]:
    """Set what trains, dropout and precision. Without `training`, freeze everything."""
    require_usable_adapter(loaded)
    inner = without_wrapper(loaded)
    with checking_kernels(inner, numerics):
        anatomy = examine(inner.eval())
        if training is not None:
            model = choose_trainable(loaded, anatomy, training)
        else:
            # Merging is faster, but into rounded weights it would lose part of the adapter.
            merges = has_adapter(loaded) and not (numerics.is_mixed or numerics.quantization)
            model = (loaded.merge_and_unload() if merges else loaded).requires_grad_(False)
        disable_dropout(model)
        mix_precision(inner, inner.get_output_embeddings(), numerics)
    return model, anatomy
