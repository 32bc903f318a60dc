"""Finding the parts of a model by watching it run, so that no family needs code of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

from onetrunk.core.errors import UsageError, try_or_none
from onetrunk.model.kv_cache.cache import Caching

_PAST_SPECIAL_TOKENS = 2000


def first_ordinary_id(model: Any) -> int:
    """Return an id past the special tokens, on which rounding errors can be far larger."""
    vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", 0)
    return _PAST_SPECIAL_TOKENS if vocabulary > 2 * _PAST_SPECIAL_TOKENS else 0


@dataclass(frozen=True)
class Anatomy:
    """The parts of a model, named by module paths that also hold in its twins."""

    decoder: str
    blocks: str
    blocks_return_tuples: bool
    attentions: tuple[str, ...]  # the encoder's too
    positionwise: tuple[str, ...]  # the last block's parts from its attention's output on
    after_blocks: tuple[str, ...]  # the final norm
    encoder: str | None
    start_ids: list[int]  # what an encoder-decoder's decoder reads first
    decoder_output: type
    caching: Caching
    width: int
    long_ropes: tuple[str, ...] = ()
    is_recurrent: bool = False  # some layer keeps a state that is not keys and values


def examine(model: Any) -> Anatomy:
    paths = {module: path for path, module in model.named_modules()}
    decoder = next(
        (part for part in (model.get_decoder(), model.base_model) if stack_of(part) is not None),
        model,
    )
    blocks = stack_of(decoder)
    if blocks is None or decoder is model:
        raise UsageError(f"model.name: found no stack of decoder blocks in {type(model).__name__}.")
    encoder = paths[model.get_encoder()] if model.config.is_encoder_decoder else None

    ids = torch.ones(1, 2, dtype=torch.long, device=model.device)
    inputs = {"decoder_input_ids": ids} if encoder else {}
    with calls_inside(decoder) as calls, torch.no_grad():
        model(input_ids=ids, attention_mask=ids, use_cache=False, **inputs)
    called = [module for module, _ in calls]
    if decoder not in called or blocks[-1] not in called:
        raise UsageError(f"model.name: {type(model).__name__} does not run its blocks in a stack.")
    last_block = called.index(blocks[-1])
    output = calls[-1][1]
    # An encoder-decoder's decoder reads next to nothing but the response.
    positionwise = [] if encoder else _find_positionwise(blocks[-1], called)
    return Anatomy(
        decoder=paths[decoder],
        blocks=paths[blocks],
        blocks_return_tuples=not isinstance(calls[last_block][1], torch.Tensor),
        attentions=tuple(path for module, path in paths.items() if _is_attention(module)),
        positionwise=tuple(paths[part] for part in positionwise),
        after_blocks=tuple(paths[module] for module in called[last_block + 1 : -1]),
        encoder=encoder,
        start_ids=start_ids(model.config, model.generation_config) if encoder else [],
        decoder_output=type(output),
        caching=Caching.of(model),
        width=output[0].shape[-1],
        long_ropes=find_long_ropes(model),
        is_recurrent=_is_recurrent(model.config),
    )


def _is_recurrent(config: Any) -> bool:
    layers = try_or_none(lambda: DynamicCache(config=config).layers, "The cache") or []
    return any(isinstance(layer, LinearAttentionLayer) for layer in layers)


def may_pack(model: Any, anatomy: Anatomy) -> bool:
    """Return whether only transformers' attention functions mix tokens, at given positions."""
    config = model.config.get_text_config(decoder=True)
    return (
        anatomy.caching.takes_positions
        and not anatomy.is_recurrent
        and getattr(model.get_submodule(anatomy.decoder), "_can_set_attn_implementation", bool)()
        and config._attn_implementation in ("sdpa", "eager")
        # Llama 4 scales late queries by their place in the input, which no short probe can show.
        and not getattr(config, "attn_temperature_tuning", False)
    )


def find_long_ropes(model: nn.Module) -> tuple[str, ...]:
    modules = model.named_modules()
    return tuple(path for path, module in modules if vars(module).get("rope_type") == "longrope")


def is_multimodal(config: Any) -> bool:
    """Return whether this is a language model inside a wrapper that reads images too."""
    is_wrapper = not config.is_encoder_decoder and config.get_text_config() is not config
    return is_wrapper and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def text_backbone(model: Any) -> Any:
    """Return the backbone, less any towers for images and sound."""
    return model.get_decoder() if is_multimodal(model.config) else model.base_model


def _find_positionwise(block: nn.Module, called: list[nn.Module]) -> list[nn.Module]:
    """Find the parts from attention's output on. The first with a matrix counts as attention."""

    def parts_of(module: nn.Module) -> list[nn.Module]:
        parts = [part for part in module.children() if part in called and _has_matrix(part)]
        return sorted(parts, key=called.index)

    if not (parts := parts_of(block)):
        return []
    projections = parts_of(parts[0])
    while len(projections) == 1:  # a wrapper
        projections = parts_of(projections[0])
    return projections[-1:] + parts[1:]


def _is_attention(module: nn.Module) -> bool:
    """Return whether this is an innermost module with "Attention" in its class name."""
    return [part for part in module.modules() if "Attention" in type(part).__name__] == [module]


def _has_matrix(module: nn.Module) -> bool:
    return any(weight.ndim > 1 for weight in module.parameters())


def stack_of(module: nn.Module) -> nn.ModuleList | None:
    lists = [part for part in module.modules() if isinstance(part, nn.ModuleList)]
    return max(lists, key=lambda part: sum(p.numel() for p in part.parameters()), default=None)


@contextmanager
def calls_inside(root: nn.Module) -> Iterator[list[tuple[nn.Module, Any]]]:
    """Record each module and its output, in the order in which they return."""
    calls: list[tuple[nn.Module, Any]] = []
    with ExitStack() as hooks:
        for module in root.modules():
            hooks.enter_context(module.register_forward_hook(lambda m, _, y: calls.append((m, y))))
        yield calls


def start_ids(model_config: Any, generation_config: Any) -> list[int]:
    forced = generation_config.forced_bos_token_id  # mBART's and NLLB's target language
    for name in ("decoder_start_token_id", "bos_token_id"):
        for config in (generation_config, model_config):
            if (token := getattr(config, name, None)) is not None:
                return [token] if forced is None else [token, forced]
    raise UsageError("model.name: the model's config has no decoder_start_token_id. Add one.")
