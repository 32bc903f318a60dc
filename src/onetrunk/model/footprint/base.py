"""The memory that a model takes, from its config alone. All sizes are in bytes."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from onetrunk.core.errors import try_or_none
from onetrunk.core.ops.batching import pad
from onetrunk.core.ops.precision import Numerics, has_native_bf16
from onetrunk.core.types import Extent
from onetrunk.model.config import ModelConfig
from onetrunk.model.footprint.tracing import Hollow, Trace, Usage
from onetrunk.model.footprint.weights import Weights, weigh
from onetrunk.model.loading import hub
from onetrunk.model.loading.quantized import find_quantizable
from onetrunk.model.network.anatomy import text_backbone
from onetrunk.model.network.classifier import probe_ids
from onetrunk.model.network.reward_model import prepare_classifier
from onetrunk.model.patches.experts import adapted_experts
from onetrunk.model.patches.mixed_precision import check_range
from onetrunk.model.patches.reroute import blocks_in, checkpoint_blocks

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
_STATES_A_BLOCK = 24  # that a typical block keeps for its backward pass
_GRADIENTS_AT_ONCE = 3  # of the size of the largest activation

Recomputed = Literal["nothing", "experts", "blocks"]  # in the backward pass


class Activations(NamedTuple):
    """The activation memory of one sequence."""

    kept: int  # from the forward pass for the backward pass
    backward: int  # beside that


class Footprint(ABC):
    weights: Weights
    trainable_head = 0  # a vocabulary-wide one
    head_sum = 0  # adding up its gradient over several chunks
    recurrent_state = 0  # of one sequence

    def __init__(
        self, key: str, model: Any, numerics: Numerics, whole_modules: Sequence[str]
    ) -> None:
        check_range(key, model.config, numerics)
        self.numerics = numerics
        self.width: int = model.get_input_embeddings().weight.shape[1]
        self.rescaling_length = hub.rescaling_length(model.config)
        self._model = model.eval()
        self._hollow = Hollow(model)
        self._on_cpu = Numerics(CPU, numerics.precision)
        quantized = find_quantizable(model, whole_modules) if numerics.quantization else {}
        self._quantized = list(quantized.values())
        self._is_guessed = False
        self._trace = cache(self._record_trace)
        self.reading = cache(self._estimate_inference)
        self.learning = cache(self._estimate_training)

    @property
    def prefix(self) -> int:
        """The bytes cached per token of a shared prompt: keys and values, or an encoder state."""
        states = (
            1
            if self._model.config.is_encoder_decoder
            else 2 * len(blocks_in(text_backbone(self._model)))
        )
        return states * self.width * self.numerics.dtype.itemsize

    def _estimate_inference(self, extent: Extent, padded: bool) -> int:
        """Estimate one sequence's peak memory in a pass without gradients."""
        return self._usage(extent, padded, learns=False, recomputed="nothing").peak

    def _estimate_training(self, extent: Extent, padded: bool, checkpointing: bool) -> Activations:
        plain = self._usage(extent, padded, learns=True, recomputed="nothing")
        backward = _GRADIENTS_AT_ONCE * plain.largest_kept
        if not (checkpointing or adapted_experts(self._model)):
            return Activations(plain.kept, backward)
        kept = self._usage(extent, padded, True, "blocks" if checkpointing else "experts").kept
        return Activations(kept, plain.block_kept + backward)

    @abstractmethod
    def _run_pass(self, padded: bool) -> Any:
        """Run one sequence whose lengths are the primes, and if `padded` a shorter one too."""

    def _lengths(self, extent: Extent) -> dict[int, int]:
        return dict.fromkeys(self._hollow.primes, extent.longest)

    def _usage(self, extent: Extent, padded: bool, learns: bool, recomputed: Recomputed) -> Usage:
        usage = self._trace(padded, learns, recomputed).at(self._lengths(extent))
        return Usage(*(size // (1 + padded) for size in usage))

    def _record_trace(self, padded: bool, learns: bool, recomputed: Recomputed) -> Trace:
        blocks = blocks_in(self._model)
        parts = {"blocks": blocks, "experts": adapted_experts(self._model)}.get(recomputed, [])
        with torch.set_grad_enabled(learns), checkpoint_blocks(parts):
            trace = self._watch(lambda: self._run_pass(padded))
        a_block = 1 if recomputed == "blocks" else _STATES_A_BLOCK
        states = a_block * len(blocks) if learns else _STATES_A_BLOCK
        return trace or self._guess(states * (1 + padded))

    def _watch(self, work: Callable[[], Any]) -> Trace | None:
        """Trace the allocations of `work`. Return None if the model fails without weights."""

        def record() -> Trace:
            with self._as_on_its_device(), self._hollow.tracing(blocks_in(self._model)) as trace:
                _held = work()
            return trace

        return try_or_none(record, "The trace")

    def _guess(self, states: int) -> Trace:
        """Make up a trace of so many fp32 hidden states for each token."""
        if not self._is_guessed:
            logger.warning(f"{type(self._model).__name__} cannot be traced, so its plan is rough.")
        self._is_guessed = True
        return Trace(
            [4 * self.width * self._hollow.primes[0]] * states, [(at, 1) for at in range(states)]
        )

    @contextmanager
    def _as_on_its_device(self) -> Iterator[None]:
        """Make a pass on the CPU keep the extra tensors that it would keep on CUDA."""
        numerics, config = self.numerics, self._model.config.get_text_config()
        with ExitStack() as changes:
            if numerics.device.type == "cuda":
                for norm in (m for m in self._model.modules() if isinstance(m, nn.LayerNorm)):
                    changes.enter_context(norm.register_forward_pre_hook(lambda _, x: x[0].float()))
                # Of its fused kernels only flash attention takes grouped queries.
                heads = getattr(config, "num_attention_heads", None)
                is_grouped = (getattr(config, "num_key_value_heads", None) or heads) != heads
                if is_grouped and not (numerics.is_mixed and has_native_bf16(numerics.device)):
                    changes.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield


class ReaderFootprint(Footprint):
    """The footprint of a classifier, or of a bare encoder that never trains."""

    def __init__(
        self, key: str, hollow: Any, training: ModelConfig | None, numerics: Numerics
    ) -> None:
        super().__init__(
            key, hollow, numerics, training.lora.modules if training and training.lora else ()
        )
        config = hollow.config.get_text_config()
        config.pad_token_id = getattr(config, "pad_token_id", None) or 0
        with self._hollow:
            prepare_classifier(hollow, training, self._on_cpu)
        self._hollow.fill(hollow)
        self.weights = weigh(hollow, self._quantized, numerics)

    def _run_pass(self, padded: bool) -> Any:
        length = self._hollow.primes[0] - self._model.config.is_encoder_decoder
        rows = [probe_ids(self._model, length - row) for row in range(1 + padded)]
        ids, mask = pad(rows, CPU, filler=self._model.config.get_text_config().pad_token_id)
        return self._model(input_ids=ids, attention_mask=mask)[0]
