"""Making a loaded model fast, with every change checked against its own forward pass."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from onetrunk.errors import UsageError
from onetrunk.model.anatomy import Anatomy
from onetrunk.model.kernels import use_fast_kernels
from onetrunk.model.language_model import LanguageModel, Shortcuts
from onetrunk.model.mixed import overflow
from onetrunk.model.probe import (
    Probe,
    Route,
    continued,
    decoded,
    decoded_as_twin,
    decoded_in_every_way,
    graphed,
    replayed,
    scored,
)
from onetrunk.model.trainable import trains
from onetrunk.ops.precision import Numerics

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


def disable_dropout(model: nn.Module) -> None:
    """By rate as well as by mode, since engines and users call `train()`."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
                setattr(module, name, 0.0)


@torch.no_grad()
def tune(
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
    use_fast_kernels(model)
    shortcuts = Shortcuts()
    if not probe.passes(scored, shortcuts):
        raise UsageError(
            f"model.name: {type(model).__name__} gives other logits in a padded batch than alone, "
            "or attends to later tokens, so it cannot be trained as a generator."
        )

    options: dict[str, tuple[Route, list[Any]]] = {
        "chunked_head": (scored, [True]),
        "kv_cache": (decoded, [True]),
    }
    if not anatomy.encoder:
        options["chunked_prefill"] = (decoded, [True])
    if anatomy.positionwise:
        options["trimmed_last_block"] = (scored, [True])
    has_frozen_encoder, frozen = frozen_parts(model, anatomy)
    if has_frozen_encoder:
        options["frozen_encoder"] = (replayed, [True])
    if frozen:
        # T5's first block computes the position bias of the others, so it may have to run.
        options["frozen_blocks"] = (replayed, [range(frozen), range(1, frozen)])
        if twin_decodes:
            options["twin_decoding"] = (decoded_as_twin, [True])
    if shares:
        options["shared_prompts"] = (continued, [True])
    if graphs:
        options["cuda_graphs"] = (graphed, [True])
    if shares_cache:  # last, so that those before it are checked without it too
        options["shared_cache"] = (decoded_in_every_way, [True])

    active = {}
    for name, (route, values) in options.items():
        candidates = (replace(shortcuts, **{name: value}) for value in values)
        exact = next((tried for tried in candidates if probe.passes(route, tried)), None)
        active[name] = exact is not None
        shortcuts = exact or shortcuts
        if exact is None:
            warn_of_plain_path(name, model)
    return LanguageModel(model, anatomy, shortcuts), active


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
