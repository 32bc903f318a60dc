"""The memory that a model takes, from its config alone. All sizes are in bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from onetrunk.errors import is_out_of_memory
from onetrunk.model.anatomy import examine
from onetrunk.model.checkpointing import blocks_in, checkpointed
from onetrunk.model.classifier import probe_ids
from onetrunk.model.config import ModelConfig
from onetrunk.model.decoding import Decoding
from onetrunk.model.generator import GeneratorSource, generator_class
from onetrunk.model.kernels import use_fast_kernels
from onetrunk.model.language_model import LanguageModel, Shortcuts
from onetrunk.model.mixed import check_range, mix_precision, product_weights
from onetrunk.model.quantized import BYTES_A_WEIGHT, quantizable
from onetrunk.model.reward_model import prepare_classifier
from onetrunk.model.tracing import Hollow, Trace, Usage
from onetrunk.model.trainable import choose_trainable, without_wrapper
from onetrunk.model.tuning import frozen_parts
from onetrunk.ops.batching import length_mask, pad
from onetrunk.ops.precision import Numerics
from onetrunk.types import Extent, Sequences

_CPU = torch.device("cpu")
_GRADIENTS_AT_ONCE = 3  # of the size of the largest activation


class Weights(NamedTuple):
    frozen: int
    trainable: int
    snapshot: int  # a frozen copy of what trains
    casts: int  # what trains in the low precision, during a pass
    largest: int  # one tensor, in fp32
    largest_trainable: int
    largest_block: int
    unpacked: int  # a quantised layer, while it is used
    merged: int  # the layers that have adapters, with those added in


class Activations(NamedTuple):
    """For one sequence."""

    kept: int  # from the forward pass for the backward pass
    backward: int  # beside that


class Footprint(ABC):
    weights: Weights

    def __init__(self, key: str, model: Any, numerics: Numerics) -> None:
        check_range(key, model.config, numerics)
        self.numerics = numerics
        self.width: int = model.get_input_embeddings().weight.shape[1]
        self._model = model.eval()
        self._hollow = Hollow(model)
        self._on_cpu = Numerics(_CPU, numerics.precision)
        self._quantized = list(quantizable(model).values()) if numerics.quantization else []
        self._trace = cache(self._traced)
        self.reading = cache(self._reading)
        self.learning = cache(self._learning)

    def _reading(self, extent: Extent, padded: bool) -> int:
        """The peak of one sequence's share of a pass without gradients."""
        return self._usage(extent, padded, learns=False, checkpointing=False).peak

    def _learning(self, extent: Extent, padded: bool, checkpointing: bool) -> Activations:
        plain = self._usage(extent, padded, learns=True, checkpointing=False)
        backward = _GRADIENTS_AT_ONCE * plain.largest_kept
        if not checkpointing:
            return Activations(plain.kept, backward)
        inputs = self._usage(extent, padded, learns=True, checkpointing=True).kept
        return Activations(inputs, plain.block_kept + backward)

    @abstractmethod
    def _pass(self, padded: bool) -> Any:
        """Reads one sequence whose lengths are the primes, and if `padded` a shorter one."""

    def _lengths(self, extent: Extent) -> dict[int, int]:
        return dict.fromkeys(self._hollow.primes, extent.longest)

    def _usage(self, extent: Extent, padded: bool, learns: bool, checkpointing: bool) -> Usage:
        usage = self._trace(padded, learns, checkpointing).at(self._lengths(extent))
        return Usage(*(size // (1 + padded) for size in usage))

    def _traced(self, padded: bool, learns: bool, checkpointing: bool) -> Trace:
        with (
            torch.set_grad_enabled(learns),
            checkpointed(blocks_in(self._model) if checkpointing else ()),
        ):
            return self._watch(lambda: self._pass(padded))

    def _watch(self, work: Callable[[], Any]) -> Trace:
        with self._hollow.tracing(blocks_in(self._model)) as trace:
            _held = work()
        return trace

    def _weigh(self) -> Weights:
        packed = {layer.get_parameter("weight") for layer in self._quantized}
        share = BYTES_A_WEIGHT[self.numerics.quantization or "int8"]

        def size(weight: nn.Parameter) -> int:
            return round(weight.numel() * share) if weight in packed else weight.nbytes

        model, narrow = self._model, self.numerics.dtype.itemsize
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        rounded = sum(weight.numel() for weight in product_weights(model) if weight.requires_grad)
        adapted = [layer.weight for layer in model.modules() if hasattr(layer, "lora_A")]
        return Weights(
            frozen=sum(size(weight) for weight in model.parameters() if not weight.requires_grad)
            + sum(buffer.nbytes for buffer in model.buffers()),
            trainable=sum(map(size, trained)),
            snapshot=sum(map(size, trained)) - (4 - narrow) * rounded,
            casts=narrow * rounded * self.numerics.is_mixed,
            largest=4 * max(weight.numel() for weight in model.parameters()),
            largest_trainable=max(map(size, trained), default=0),
            largest_block=max(
                (sum(map(size, b.parameters())) for b in blocks_in(model)), default=0
            ),
            unpacked=2 * 4 * max((weight.numel() for weight in packed), default=0),
            merged=4 * sum(weight.numel() for weight in {*adapted, *packed}),
        )


class GeneratorFootprint(Footprint):
    def __init__(
        self, source: GeneratorSource, training: ModelConfig | None, numerics: Numerics
    ) -> None:
        super().__init__(
            "model.precision", source.hollow_as(generator_class(source.config)), numerics
        )
        self.vocabulary = source.vocabulary
        model = self._model
        if source.has_own_head:
            head = model.get_output_embeddings()
            head.weight = nn.Parameter(torch.empty_like(head.weight, device="meta"))
            self._hollow.fill(model)
        if source.start_ids:  # the config alone may lack it
            model.generation_config.decoder_start_token_id = source.start_ids[0]
        with self._hollow:
            anatomy = examine(model)
        if anatomy.encoder:
            anatomy = replace(anatomy, start_ids=source.start_ids[:1])
        if training is None:
            model.requires_grad_(False)
        else:
            self._hollow.fill(without_wrapper(choose_trainable(model, anatomy, training)))
        with self._hollow:
            mix_precision(model, model.get_output_embeddings(), self._on_cpu)
        use_fast_kernels(model)
        self.weights = self._weigh()
        self.trains_head = any(p.requires_grad for p in model.get_output_embeddings().parameters())
        self._frozen_parts = frozen_parts(model, anatomy)
        self._policy = LanguageModel(model, anatomy, Shortcuts(chunked_head=True, kv_cache=True))
        self._decoding = self._decoding_trace()
        self.cache = cache(self._cache)

    def _cache(self, extent: Extent) -> int:
        """What decoding holds for one sequence."""
        return self._decoding.at(self._lengths(extent)).kept

    def frozen_states(self, extent: Extent) -> int:
        """The frozen work of one sequence."""
        encoder, blocks = self._frozen_parts
        decoded = extent.response if self._policy.anatomy.encoder else extent.longest
        positions = extent.prompt * encoder + decoded * bool(blocks)
        return positions * self._policy.anatomy.width * self.numerics.dtype.itemsize

    def _lengths(self, extent: Extent) -> dict[int, int]:
        if self._policy.anatomy.encoder is None:
            return super()._lengths(extent)
        return dict(zip(self._hollow.primes, (extent.prompt, extent.response), strict=True))

    def _shape(self) -> tuple[int, int]:
        prompt, response = self._hollow.primes
        return prompt, response if self._policy.anatomy.encoder else 1

    def _pass(self, padded: bool) -> Any:
        (prompt, response), rows = self._shape(), range(1 + padded)
        prompts, responses = [[1] * (prompt - row) for row in rows], [[1] * response for _ in rows]
        mask = length_mask([response for _ in rows], _CPU)
        return self._policy.response_states(Sequences(prompts, responses, mask))

    @torch.no_grad()
    def _decoding_trace(self) -> Trace:
        prompt, response = self._shape()

        def begin() -> Decoding:
            decoding = Decoding([[1] * prompt], response, prompt, record=False)
            decoding.next_states(self._policy)
            return decoding

        for plainer in (Shortcuts(chunked_head=True), Shortcuts()):
            try:
                return self._watch(begin)
            except Exception as error:  # the loaded model will not take that shortcut either
                if is_out_of_memory(error):
                    raise
                self._policy.shortcuts = plainer
        return self._watch(begin)


class ReaderFootprint(Footprint):
    """Of a model that reads a text whole: a classifier, or a bare encoder that never trains."""

    def __init__(
        self, key: str, hollow: Any, training: ModelConfig | None, numerics: Numerics
    ) -> None:
        super().__init__(key, hollow, numerics)
        config = hollow.config.get_text_config()
        config.pad_token_id = getattr(config, "pad_token_id", None) or 0
        with self._hollow:
            prepare_classifier(hollow, training, self._on_cpu)
        self._hollow.fill(hollow)
        self.weights = self._weigh()

    def _pass(self, padded: bool) -> Any:
        length = self._hollow.primes[0] - self._model.config.is_encoder_decoder
        rows = [probe_ids(self._model, length - row) for row in range(1 + padded)]
        ids, mask = pad(rows, _CPU, filler=self._model.config.get_text_config().pad_token_id)
        return self._model(input_ids=ids, attention_mask=mask)[0]
