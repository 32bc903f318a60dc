"""The memory that a language model takes, from its config alone. All sizes are in bytes."""

from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from onetrunk.core.ops.batching import BUCKET_PADDING, Bucket, Pack, length_mask
from onetrunk.core.ops.precision import Numerics
from onetrunk.core.types import Extent, Ids, Sequences
from onetrunk.model.config import ModelConfig
from onetrunk.model.fast_paths.verify import frozen_parts, list_fast_paths
from onetrunk.model.footprint.base import CPU, Activations, Footprint, Recomputed
from onetrunk.model.footprint.tracing import Trace, Usage
from onetrunk.model.footprint.weights import weigh
from onetrunk.model.kv_cache.cache import has_slots
from onetrunk.model.kv_cache.decoding import Decoding, decoding_class
from onetrunk.model.kv_cache.slots import Wave
from onetrunk.model.loading.generator import GeneratorSource, generator_class
from onetrunk.model.loading.lora import is_named
from onetrunk.model.loading.prepare import prepare_generator
from onetrunk.model.loading.trainable import has_adapter
from onetrunk.model.loading.vocabulary import plain_layer
from onetrunk.model.network.anatomy import may_pack
from onetrunk.model.network.language_model import WORTH_TRIMMING, FastPaths, LanguageModel
from onetrunk.model.network.q_heads import add_q_heads
from onetrunk.model.patches.modules import use_fast_modules
from onetrunk.model.patches.reroute import blocks_in
from onetrunk.model.patches.sampling_copy import find_copied_layers

_ATTENTION_SHARE = 1 / 4  # of what a block keeps: queries, keys, values and their result
_BACKWARD_GRAPH = 1.5  # what a backward pass keeps, as a share of what its forward pass does


class _Traced(LanguageModel):
    """Packs equal rows as it would ragged ones, since a trace can scale only equal lengths."""

    packs = False

    def _pack(self, prefixes: Any, prompts: Any, lengths: list[int]) -> tuple[None, Pack] | None:
        if not self.packs or len(lengths) == 1:
            return None
        pack = Pack(lengths, CPU)
        pack.buckets = [Bucket([row], [0], length) for row, length in enumerate(lengths)]
        return None, pack


class GeneratorFootprint(Footprint):
    def __init__(
        self,
        source: GeneratorSource,
        training: ModelConfig | None,
        numerics: Numerics,
        q_heads: bool = False,
    ) -> None:
        numerics = source.as_stored(numerics, training)
        hollow = source.hollow_as(generator_class(source))
        training = _with_loaded_modules(training, source, hollow)
        super().__init__("model.precision", hollow, numerics, source.whole_modules)
        self.vocabulary = source.vocabulary
        model = self._model
        if source.has_own_head:
            head = model.get_output_embeddings()
            head.weight = nn.Parameter(torch.empty_like(head.weight, device="meta"))
            self._hollow.fill(model)
        if source.start_ids:  # the config alone may lack it
            model.generation_config.decoder_start_token_id = source.start_ids[0]
        with self._hollow:
            _, anatomy = prepare_generator(model, training, self._on_cpu)
        self._hollow.fill(model)
        anatomy = replace(anatomy, start_ids=anatomy.start_ids[:1])
        use_fast_modules(model)
        self.weights = weigh(model, self._quantized, numerics)
        head = plain_layer(model.get_output_embeddings())
        self.trainable_head = head.weight.nbytes * head.weight.requires_grad
        self.head_sum = self.trainable_head
        is_new_adapter = (
            training and training.lora and not (source.adapter or has_adapter(training.name))
        )
        self.reference = 0 if is_new_adapter and not source.whole_modules else self.weights.snapshot
        self.has_q_heads = q_heads
        self.caps_logits = bool(
            getattr(model.config.get_text_config(), "final_logit_softcapping", 0)
        )
        if q_heads:
            trains = training is not None
            self.weights = add_q_heads(self.weights, anatomy.width, self.vocabulary, trains)
            self.head_sum += 2 * 4 * anatomy.width * self.vocabulary * trains
        self._attention = source.attention or model.config._attn_implementation
        self._frozen_parts = frozen_parts(model, anatomy)
        self._policy = _Traced(model, anatomy, FastPaths())
        self._decoding = self._record_decoding_trace()
        self.cache = cache(self._estimate_cache)
        self.sampling_copy = cache(self._weigh_sampling_copy)
        self._unfused_trace = cache(self._record_unfused_trace)
        self._trimmed_trace = cache(self._record_trimmed_trace)
        if anatomy.is_recurrent:
            self.recurrent_state = self.cache(Extent(0, 0, 0, 0))
        if may_pack(model, anatomy):
            self._policy.packs = True
            self._policy.packs = self._watch(lambda: self._run_pass(padded=True)) is not None

    def _estimate_cache(self, extent: Extent) -> int:
        """Estimate the memory that decoding holds for one sequence."""
        return self._decoding.at(self._lengths(extent)).kept

    @cached_property
    @torch.no_grad()
    def can_share_keys(self) -> bool:
        """Whether its attention leaves keys and values to transformers' `sdpa` function."""
        fast_paths = FastPaths(chunked_head=True, kv_cache=True)
        model = LanguageModel(self._model, self._policy.anatomy, fast_paths)

        def share() -> None:
            assert has_slots(self._model.config)
            _decode_one_token(model, [1, 1], Wave([0, 1], 2, prompt_slots=1, sharers=2), 2)

        return self._attention == "sdpa" and self._watch(share) is not None

    def _weigh_sampling_copy(self, packs: bool) -> int:
        """Return the size of the layers that are worth a copy for sampling."""
        blocks = self._model.get_submodule(self._policy.anatomy.blocks)
        layers = () if self.numerics.quantization else find_copied_layers(blocks, packs)
        return sum(layer.weight.nbytes for layer in layers)

    def second_order(self, extent: Extent, padded: bool) -> Activations:
        """Estimate one sequence's memory when its backward pass is differentiated too."""
        usage = self._unfused_trace(padded).at(self._lengths(extent))
        kept = usage.kept // (1 + padded)
        return Activations(kept, round(_BACKWARD_GRAPH * kept))

    def _record_unfused_trace(self, padded: bool) -> Trace:
        with sdpa_kernel(SDPBackend.MATH):
            return self._record_trace(padded, True, "nothing")

    def list_fast_paths(self, **asked: bool) -> list[str]:
        return list(list_fast_paths(self._model, self._policy.anatomy, **asked))

    def frozen_states(self, extent: Extent) -> int:
        """Return the size of one sequence's cached frozen states."""
        encoder, blocks = self._frozen_parts
        decoded = extent.response if self._policy.anatomy.encoder else extent.longest
        positions = extent.prompt * encoder + decoded * bool(blocks)
        return positions * self._policy.anatomy.width * self.numerics.dtype.itemsize

    def _usage(self, extent: Extent, padded: bool, learns: bool, recomputed: Recomputed) -> Usage:
        usage = self._trimmed_usage(extent, padded, learns, recomputed)
        has_buckets = padded and self._policy.packs and self.numerics.device.type == "cuda"
        padding = _ATTENTION_SHARE * BUCKET_PADDING * (has_buckets and recomputed != "blocks")
        return usage._replace(kept=round(usage.kept * (1 + padding)))

    def _trimmed_usage(
        self, extent: Extent, padded: bool, learns: bool, recomputed: Recomputed
    ) -> Usage:
        """Estimate memory use, scaling a trimmed last block up from one traced response token."""
        whole = super()._usage(extent, padded, learns, recomputed)
        responses = extent.longest // extent.shortest  # in the room of the longest sequence
        share = responses * extent.response / extent.longest
        if not (learns and self._policy.anatomy.positionwise and share <= WORTH_TRIMMING):
            return whole
        trace = self._trimmed_trace(padded, recomputed)
        least = trace.at(self._lengths(extent)).kept // (1 + padded)
        picked = extent.response * self.width * self.numerics.dtype.itemsize  # attention's output
        return whole._replace(kept=round(least + share * (whole.kept - least)) + picked)

    def _record_trimmed_trace(self, padded: bool, recomputed: Recomputed) -> Trace:
        fast_paths = self._policy.fast_paths
        self._policy.fast_paths = replace(fast_paths, trimmed_last_block=True)
        try:
            return self._record_trace(padded, True, recomputed)
        finally:
            self._policy.fast_paths = fast_paths

    def _lengths(self, extent: Extent) -> dict[int, int]:
        if self._policy.anatomy.encoder is None:
            return super()._lengths(extent)
        return dict(zip(self._hollow.primes, (extent.prompt, extent.response), strict=True))

    def _shape(self) -> tuple[int, int]:
        prompt, response = self._hollow.primes
        return prompt, response if self._policy.anatomy.encoder else 1

    def _run_pass(self, padded: bool) -> Any:
        (prompt, response), rows = self._shape(), range(1 + padded)
        prompts = [[1] * (prompt if self._policy.packs else prompt - row) for row in rows]
        responses = [[1] * response for _ in rows]
        mask = length_mask([response for _ in rows], CPU)
        return self._policy.response_states(Sequences(prompts, responses, mask))

    @torch.no_grad()
    def _record_decoding_trace(self) -> Trace:
        prompt, response = self._shape()

        begin = partial(_decode_one_token, self._policy, [1] * prompt, Wave([0], 1), response)

        # What fails here, the loaded model will not take either.
        for fast_paths in (
            FastPaths(chunked_head=True, kv_cache=True),
            FastPaths(chunked_head=True),
            FastPaths(),
        ):
            self._policy.fast_paths = fast_paths
            if trace := self._watch(begin):
                return trace
        return self._guess(2 * len(blocks_in(self._model)))


def _decode_one_token(model: LanguageModel, prompt: Ids, wave: Wave, new_tokens: int) -> Decoding:
    decoding = decoding_class(model)([model], [prompt] * wave.slots, wave, new_tokens, len(prompt))
    decoding.admit()
    decoding.prepare(1)
    decoding.next_states()
    return decoding


def _with_loaded_modules(
    training: ModelConfig | None, source: GeneratorSource, hollow: Any
) -> ModelConfig | None:
    """Have the adapter that stands in for a loaded one train the same whole modules."""
    if not (training and training.lora and (source.adapter or has_adapter(training.name))):
        return training
    modules = [path for path, _ in hollow.named_modules() if is_named(path, source.whole_modules)]
    return training.model_copy(
        update={"lora": training.lora.model_copy(update={"modules": modules})}
    )
