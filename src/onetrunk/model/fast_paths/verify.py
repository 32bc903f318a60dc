"""Switching on each fast path that gives the model's own logits for a few tokens."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from onetrunk.core.errors import UsageError, try_or_none
from onetrunk.core.ops.batching import length_mask
from onetrunk.core.ops.graphs import CudaGraph
from onetrunk.core.ops.precision import Numerics
from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import FrozenStates, Ids, Sequences
from onetrunk.model.kv_cache.decoding import can_refill, decoding_class
from onetrunk.model.kv_cache.prefixes import use_prefixes
from onetrunk.model.kv_cache.slots import Wave
from onetrunk.model.loading.trainable import trains
from onetrunk.model.network.anatomy import Anatomy, first_ordinary_id, may_pack
from onetrunk.model.network.language_model import FastPaths, LanguageModel
from onetrunk.model.patches.experts import expert_weights
from onetrunk.model.patches.mixed_precision import overflow
from onetrunk.model.patches.modules import use_fast_modules

# Ragged on both sides, with a prompt twice and rows that end early: padding, sharing and leaving.
_PROMPTS = [[5, 9, 4, 7, 6, 8, 3], [5, 9, 4, 7, 6, 8, 3], [8, 4, 6]]
_RESPONSES = [[7, 3], [4, 8, 5], [9, 5, 6, 4]]
_ONE_PASS, _SMALL_PASSES = 64, 4  # tokens: both prompts together, or the long one in pieces
_IDS = 10  # more than any id in those texts
_GRADIENT_TOLERANCE = 0.15  # it allows for bf16, and a gradient that is cut off is further away


# A way to get the logits of every response token of the probe, or a stack of such.
Route = Callable[[LanguageModel], Tensor]

logger = logging.getLogger(__name__)

_PLAIN_PATHS = {
    "chunked_head": "logits are computed at every position, which takes more memory",
    "kv_cache": "each new token reads its whole sequence again, which is slow",
    "chunked_prefill": "a long prompt is read in one pass, which takes more memory",
    "continuous_batching": "waiting rows begin only when a whole batch has ended",
    "trimmed_last_block": "the last block runs at every position, in more memory than was planned",
    "cuda_graphs": "each new token is launched from Python, which is slower",
    "frozen_encoder": "the frozen encoder runs in every pass",
    "frozen_blocks": "the frozen blocks run in every pass",
    "twin_decoding": "the mask policy runs the frozen blocks again",
    "shared_prompts": "a prompt is read again for each response to it",
    "packing": "rows are padded to the longest of their micro-batch",
    "shared_cache": "each row holds a copy of its prompt, so fewer are sampled together",
}


class Probe:
    def __init__(self, model: Any, anatomy: Anatomy, tolerance: float) -> None:
        self._tolerance = tolerance
        self._model = model
        self._anatomy = anatomy
        self._expected = torch.cat(list(map(self._own_logits, *_texts(model))))

    @property
    def overflows(self) -> bool:
        return bool((self._expected.isnan() | self._expected.isposinf()).any())

    def passes(self, route: Route, fast_paths: FastPaths) -> bool:
        model = LanguageModel(self._model, self._anatomy, fast_paths)
        logits = try_or_none(lambda: route(model), str(fast_paths))
        if logits is None or logits.shape[-2:] != self._expected.shape:
            return False
        # An offset that a row's logits share means nothing, and would hide a real difference.
        found, expected = map(_centre, (logits, self._expected))
        largest = expected.nan_to_num(neginf=0).abs().max().item()
        return torch.allclose(found, expected, rtol=0, atol=self._tolerance * largest)

    def _own_logits(self, prompt: list[int], response: list[int]) -> Tensor:
        inputs = {"input_ids": prompt + response[:-1]}
        if self._anatomy.encoder is not None:
            inputs = {"input_ids": prompt}
            inputs["decoder_input_ids"] = self._anatomy.start_ids + response[:-1]
        batch = {
            name: torch.tensor([ids], device=self._model.device) for name, ids in inputs.items()
        }
        mask = torch.ones_like(batch["input_ids"])
        logits = self._model(**batch, attention_mask=mask, use_cache=False).logits
        return logits[0, -len(response) :]


def _texts(model: Any) -> tuple[list[Ids], list[Ids]]:
    first = first_ordinary_id(model)
    prompts, responses = (
        [[first + token for token in ids] for ids in part] for part in (_PROMPTS, _RESPONSES)
    )
    return prompts, responses


def _centre(logits: Tensor) -> Tensor:
    return logits.float() - logits.float().nan_to_num(neginf=0).mean(-1, keepdim=True)


def score_plainly(model: LanguageModel, frozen: list[FrozenStates] | None = None) -> Tensor:
    prompts, responses = _texts(model.model)
    mask = length_mask([len(response) for response in responses], model.device)
    return model.logits(model.response_states(Sequences(prompts, responses, mask, None, frozen)))


def _decode(
    *models: LanguageModel, slots: int = len(_PROMPTS), static: bool = False, most: int = _ONE_PASS
) -> tuple[Tensor, list[FrozenStates]]:
    """Decode the probe texts, and return the last model's logits and the frozen states."""
    model, frozen = models[-1], dict[int, FrozenStates]()
    prompts, responses = _texts(model.model)
    wave = Wave(list(range(len(prompts))), slots, *(2, 2) * model.fast_paths.shared_cache)
    new_tokens = max(map(len, responses))
    decoding = decoding_class(model)(models, prompts, wave, new_tokens, most, True, static)
    logits: list[list[Tensor]] = [[] for _ in prompts]
    tokens, latest = on_device([0] * slots, model.device), dict[str, Tensor]()

    def step() -> None:
        predicted = model.logits(decoding.next_states()[-1])
        # A replay writes to the tensor that was there when it was recorded.
        latest["logits"] = latest["logits"].copy_(predicted) if static and latest else predicted
        decoding.append(tokens[: len(predicted)])

    next_step = CudaGraph(step, model.device) if static else step
    while decoding.slots.waiting or decoding.slots.live:
        decoding.admit()
        if not static:
            decoding.drop_idle()
        decoding.prepare(1)
        given = [
            0 if row is None else responses[row][len(logits[row])] for row in decoding.slots.rows
        ]
        tokens[: len(given)] = on_device(given, model.device)
        next_step()
        for slot, row in decoding.slots.live.items():
            logits[row].append(latest["logits"][slot].clone())
            if len(logits[row]) == len(responses[row]):
                frozen |= decoding.release({slot: len(logits[row])})
    stacked = torch.stack([predicted for row in logits for predicted in row])
    return stacked, [frozen[row] for row in wave.rows]


def decode_plainly(model: LanguageModel) -> Tensor:
    return _decode(model)[0]


def decode_after_pieces(model: LanguageModel) -> Tensor:
    if model.anatomy.is_recurrent:  # so few tokens might not show that a state is dropped
        _check_gradient_through_prompts(model)
    return _decode(model, most=_SMALL_PASSES)[0]


def decode_as_twin(model: LanguageModel) -> Tensor:
    return _decode(model, model)[0]


def decode_with_refills(model: LanguageModel) -> Tensor:
    """Decode with a slot too few, so that the last row begins when the others are under way."""
    if not model.fast_paths.kv_cache:
        raise LookupError("there is no cache")
    ways = {False, model.fast_paths.cuda_graphs}
    return torch.stack([_decode(model, slots=len(_PROMPTS) - 1, static=way)[0] for way in ways])


def decode_with_graph(model: LanguageModel) -> Tensor:
    """Decode the probe texts, capturing the first step as a CUDA graph and replaying it."""
    if not getattr(model.model, "_can_compile_fullgraph", False):
        raise TypeError("a window may depend on the cache's size, which so few tokens cannot show")
    if any(map(expert_weights, model.model.modules())):
        raise TypeError("while it is recorded, transformers copies an expert for each token")
    if not model.fast_paths.kv_cache:
        raise LookupError("there is no cache")
    return _decode(model, static=True)[0]


def decode_in_every_way(model: LanguageModel) -> Tensor:
    fast_paths = model.fast_paths
    if not fast_paths.kv_cache:
        raise LookupError("there is no cache")
    ways = {
        decode_plainly: True,
        decode_as_twin: fast_paths.twin_decoding,
        decode_with_graph: fast_paths.cuda_graphs,
    }
    return torch.stack([way(model) for way, is_on in ways.items() if is_on])


def score_from_frozen(model: LanguageModel) -> Tensor:
    frozen = _decode(model)[1]
    if model.fast_paths.frozen_blocks and frozen[0].blocks is None:
        raise LookupError("blocks are recorded only when decoding with a cache")
    return score_plainly(model, frozen)


def score_after_prompts(model: LanguageModel) -> Tensor:
    if model.anatomy.is_recurrent:
        _check_gradient_through_prompts(model)
    frozen = _decode(model)[1] if _reuses_frozen(model) else []
    with use_prefixes([model], [model.read_prompts(_texts(model.model)[0][1:], frozen[1:])]):
        return score_plainly(model, frozen)


def _reuses_frozen(model: LanguageModel) -> bool:
    return bool(model.fast_paths.frozen_blocks or model.fast_paths.frozen_encoder)


@torch.enable_grad()
def _check_gradient_through_prompts(model: LanguageModel) -> None:
    """Fail if a recurrent layer ignores the state that it is given, or cuts off its gradient."""
    table, first = model.model.get_input_embeddings(), first_ordinary_id(model.model)
    nudges = torch.zeros(_IDS, table.weight.shape[1], device=model.device, requires_grad=True)

    def nudge(_table: Any, ids: Any, rows: Tensor) -> Tensor:
        return rows + embedding((ids[0] - first) % _IDS, nudges).to(rows.dtype)

    def differentiate(*states: Tensor) -> Tensor:
        loss = score_plainly(model).float().logsumexp(-1).sum()
        return torch.autograd.grad(loss, [nudges, *states])[0]  # it raises if one has no part

    with table.register_forward_hook(nudge):
        plain, read = differentiate(), model.read_prompts(_texts(model.model)[0][1:], [])
        with use_prefixes([model], [read]):
            shared = differentiate(*(own for key, own in read.states.items() if "recurrent" in key))
    if not (shared - plain).norm() <= _GRADIENT_TOLERANCE * plain.norm():
        raise ArithmeticError("the gradient does not reach the prompt")


def score_in_every_way(model: LanguageModel) -> Tensor:
    ways = {
        score_plainly: True,
        score_from_frozen: _reuses_frozen(model),
        score_after_prompts: model.fast_paths.shared_prompts,
    }
    return torch.stack([way(model) for way, is_on in ways.items() if is_on])


@torch.no_grad()
def enable_fast_paths(
    model: Any,
    anatomy: Anatomy,
    numerics: Numerics,
    twin_decodes: bool = False,
    shares: bool = False,
    graphs: bool = False,
    shares_cache: bool = False,
    refills: bool = False,
) -> tuple[LanguageModel, dict[str, bool]]:
    """Enable each fast path that proves exact. Return the model, and which ones are on."""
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

    options = list_fast_paths(model, anatomy, twin_decodes, shares, graphs, shares_cache, refills)
    active = {}
    for name, (route, values) in options.items():
        candidates = (replace(fast_paths, **{name: value}) for value in values)
        exact = next((tried for tried in candidates if probe.passes(route, tried)), None)
        active[name] = exact is not None
        fast_paths = exact or fast_paths
        if exact is None:
            warn_of_plain_path(name, model)
    return LanguageModel(model, anatomy, fast_paths), active


def list_fast_paths(
    model: Any,
    anatomy: Anatomy,
    twin_decodes: bool,
    shares_prompts: bool,
    graphs: bool,
    shares_cache: bool,
    refills: bool,
) -> dict[str, tuple[Route, list[Any]]]:
    """List the paths that apply, each with its check and the values to try. It reads no weights."""
    options: dict[str, tuple[Route, list[Any]]] = {
        "chunked_head": (score_plainly, [True]),
        "kv_cache": (decode_plainly, [True]),
    }
    if not anatomy.encoder:
        options["chunked_prefill"] = (decode_after_pieces, [True])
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
    if shares_prompts:
        options["shared_prompts"] = (score_after_prompts, [True])
    if may_pack(model, anatomy):
        options["packing"] = (score_in_every_way, [True])
    if graphs:
        options["cuda_graphs"] = (decode_with_graph, [True])
    if shares_cache:  # late, so that those before it are checked without it too
        options["shared_cache"] = (decode_in_every_way, [True])
    if refills and can_refill(model, anatomy.caching):
        options["continuous_batching"] = (decode_with_refills, [True])
    return options


def warn_of_plain_path(name: str, model: Any) -> None:
    logger.warning(f"{name} is not exact for {type(model).__name__}: {_PLAIN_PATHS[name]}.")


def frozen_parts(model: Any, anatomy: Anatomy) -> tuple[bool, int]:
    """Return whether the encoder is frozen, and how many lower blocks are."""
    if not trains(model):
        return False, 0
    blocks = model.get_submodule(anatomy.blocks)
    frozen = next(index for index, block in enumerate([*blocks, model]) if trains(block))
    has_frozen_encoder = bool(anatomy.encoder and not trains(model.get_submodule(anatomy.encoder)))
    return has_frozen_encoder, 0 if _trains_below(model, anatomy) else frozen


def _trains_below(model: Any, anatomy: Anatomy) -> bool:
    """Whether anything trains that could feed the decoder's first block."""
    above = [model.get_submodule(path) for path in (anatomy.blocks, *anatomy.after_blocks)]
    known = {parameter for part in above for parameter in part.parameters()}
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    known |= set(head.parameters()) - set(embedding.parameters())
    return any(p.requires_grad and p not in known for p in model.parameters())
