"""Preparing a loaded language model for training or inference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onetrunk.core.ops.precision import Numerics
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.trainable import (
    choose_trainable,
    has_adapter,
    merge_adapter,
    require_usable_adapter,
    without_wrapper,
)
from onetrunk.model.network.anatomy import Anatomy, examine
from onetrunk.model.patches.library_kernels import checking_kernels
from onetrunk.model.patches.mixed_precision import mix_precision, under_autocast
from onetrunk.model.patches.modules import disable_dropout


def trains_all(training: ModelConfig | None) -> bool:
    return training is not None and training.way_of_training == "full"


def prepare_generator(
    loaded: Any, training: ModelConfig | None, numerics: Numerics, rows: Sequence[int] = ()
) -> tuple[Any, Anatomy]:
    """Set what trains, dropout and precision. Without `training`, freeze everything.

    An adapter also trains the `rows` of the embedding and the head.
    """
    require_usable_adapter(loaded)
    inner = without_wrapper(loaded)
    # In inference, merging is faster, but into rounded weights it would lose part of the adapter.
    merges = (
        not (numerics.is_mixed or numerics.quantization) if training is None else not training.lora
    )
    is_legacy = training is not None and training.is_legacy
    model = merge_adapter(loaded, is_legacy) if has_adapter(loaded) and merges else loaded
    with checking_kernels(inner, numerics):
        with under_autocast(inner, numerics):
            anatomy = examine(inner.eval())
        if training is None:
            model.requires_grad_(False)
        else:
            model = choose_trainable(model, anatomy, training, rows)
            anatomy = replace(anatomy, long_ropes=()) if is_legacy else anatomy
        disable_dropout(model)
        mix_precision(inner, inner.get_output_embeddings(), numerics)
    return model, anatomy
