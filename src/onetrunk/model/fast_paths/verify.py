"""Making a loaded model fast, with every change checked against its own forward pass."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from onetrunk.core.errors import UsageError
from onetrunk.core.ops.precision import Numerics
from onetrunk.model.fast_paths.probe import (
    Probe,
    Route,
    decode_as_twin,
    decode_in_every_way,
    decode_plainly,
    decode_with_graph,
    score_after_prompts,
    score_from_frozen,
    score_plainly,
)
from onetrunk.model.loading.trainable import trains
from onetrunk.model.network.anatomy import Anatomy
from onetrunk.model.network.language_model import FastPaths, LanguageModel
from onetrunk.model.patches.mixed_precision import overflow
from onetrunk.model.patches.modules import use_fast_modules

logger = logging.getLogger(__name__)

_PLAIN_PATHS = {
    "chunked_head": "logits are computed at every position, which takes more memory",
    "kv_cache": "each new token reads its whole sequence again, which is slow",
    "chunked_prefill": "a batch's prompts are read in one pass, which takes more memory",
    "trimmed_last_block": "the last block runs at every position, in more memory than was planned",
    "cuda_graphs": "each new token is launched from Python, which is slower",
    "frozen_encoder": "the frozen encoder runs in every pass",
    "frozen_blocks": "the frozen blocks run in every pass",
    "twin_decoding": "the mask policy runs the frozen blocks again",
    "shared_prompts": "a prompt is read again for each response to it",
    "shared_cache": "each row holds a copy of its prompt, so fewer are sampled together",
}


@torch.no_grad()
def enable_fast_paths(
    model: Any,
    anatomy: Anatomy,
    numerics: Numerics,
    twin_decodes: bool = False,
    shares: bool = False,
    graphs: bool = False,
    shares_cache: bool = False,
) -> tuple[LanguageModel, dict[str, bool]]:
    """The model with every exact shortcut on, and whether each that applies to it is on."""
    probe = Probe(model, anatomy, numerics.tolerance)
    if probe.overflows and numerics.precision == "fp16":
        raise overflow("model.precision", f"{type(model).__name__} overflows")
    use_fast_modules(model)
    fast_paths = FastPaths()
    if not probe.passes(score_plainly, fast_paths):
        raise UsageError(
            f"model.name: {type(model).__name__} gives other logits in a padded batch than alone, "
            "or attends to later tokens, so it cannot be trained as a generator."
        )

    options: dict[str, tuple[Route, list[Any]]] = {
        "chunked_head": (score_plainly, [True]),
        "kv_cache": (decode_plainly, [True]),
    }
    if not anatomy.encoder:
        options["chunked_prefill"] = (decode_plainly, [True])
    if anatomy.positionwise:
        options["trimmed_last_block"] = (score_plainly, [True])
    has_frozen_encoder, frozen = frozen_parts(model, anatomy)
    if has_frozen_encoder:
        options["frozen_encoder"] = (score_from_frozen, [True])
    if frozen:
        # T5's first block computes the position bias of the others, so it may have to run.
        options["frozen_blocks"] = (score_from_frozen, [range(frozen), range(1, frozen)])
        if twin_decodes:
            options["twin_decoding"] = (decode_as_twin, [True])
    if shares:
        options["shared_prompts"] = (score_after_prompts, [True])
    if graphs:
        options["cuda_graphs"] = (decode_with_graph, [True])
    if shares_cache:  # last, so that those before it are checked without it too
        options["shared_cache"] = (decode_in_every_way, [True])

    active = {}
    for name, (route, values) in options.items():
        candidates = (replace(fast_paths, **{name: value}) for value in values)
        exact = next((tried for tried in candidates if probe.passes(route, tried)), None)
        active[name] = exact is not None
        fast_paths = exact or fast_paths
        if exact is None:
            warn_of_plain_path(name, model)
    return LanguageModel(model, anatomy, fast_paths), active


def warn_of_plain_path(name: str, model: Any) -> None:
    logger.warning(f"{name} is not exact for {type(model).__name__}: {_PLAIN_PATHS[name]}.")


def frozen_parts(model: Any, anatomy: Anatomy) -> tuple[bool, int]:
    """What training would read more than once unchanged: an encoder, and so many lower blocks."""
    if not trains(model):
        return False, 0
    blocks = model.get_submodule(anatomy.blocks)
    frozen = next(index for index, block in enumerate([*blocks, model]) if trains(block))
    has_frozen_encoder = bool(anatomy.encoder and not trains(model.get_submodule(anatomy.encoder)))
    return has_frozen_encoder, 0 if _trains_below(model, anatomy) else frozen


def _trains_below(model: nn.Module, anatomy: Anatomy) -> bool:
    """Whether anything trains that could feed the decoder's first block."""
    above = [model.get_submodule(path) for path in (anatomy.blocks, *anatomy.after_blocks)]
    known = {parameter for part in above for parameter in part.parameters()}
    return any(p.requires_grad and p not in known for p in model.parameters())
