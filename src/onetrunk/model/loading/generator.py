"""What is known of a language model before its weights are loaded."""

from functools import cached_property
from typing import Any, get_args

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
)

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Ids, Text
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading import hub
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.loading.vocabulary import is_tied
from onetrunk.model.network.anatomy import is_multimodal, start_ids


def generates(config: Any) -> bool:
    kind = type(config)
    if hasattr(config, "auto_map"):  # remote code is taken at its word
        return True
    if config.is_encoder_decoder:
        return kind in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return is_multimodal(config) or (kind in MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder)


def generator_class(source: ModelSource) -> Any:
    """Choose the class that loads a language model, which for a wrapper is the wrapper's own."""
    config, adapter = source.config, source.adapter_files
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    is_text_only = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and (
        source.settings.is_legacy
        or (adapter and adapter.fits_text_class)
        or any(name.endswith("ForCausalLM") for name in config.architectures or ())
    )
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if is_multimodal(config) and not (is_text_only or has_own_code):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


class GeneratorSource(ModelSource):
    def __init__(self, settings: ModelConfig, key: str = "model.name") -> None:
        super().__init__(settings, key)
        self._require_language_model()
        self._contexts = {p: hub.context_length(self.config, p) for p in get_args(hub.Part)}
        self._stored_outputs: int = self.config.get_text_config(decoder=True).vocab_size
        self.end_of_turn_ids: list[int] = []

    def record(self) -> dict[str, Any]:
        return super().record() | {"end_of_turn_ids": self.end_of_turn_ids}

    @property
    def vocabulary(self) -> int:
        return self._stored_outputs + self.table.rows - self.table.stored_rows

    @property
    def response_continues_prompt(self) -> bool:
        return not self.config.is_encoder_decoder

    @property
    def context(self) -> int | None:
        return self._contexts["decoder"]

    @property
    def has_own_head(self) -> bool:
        """Whether the head is untied. A later T5's config ties it, but its weights do not."""
        if not isinstance(model := self.settings.name, str):
            return not is_tied(model)
        may_untie = not (self.settings.lora or self.settings.is_legacy)
        if self.adapter_files and self.adapter_files.unties_head and may_untie:
            return True
        is_later_t5 = self.config.model_type in ("mt5", "umt5") or not getattr(
            self.config, "scale_decoder_outputs", True
        )
        return is_later_t5 and not self.settings.random_init

    @cached_property
    def start_ids(self) -> Ids:
        """What an encoder-decoder's decoder reads before the response."""
        if self.response_continues_prompt:
            return []
        return start_ids(self.config, self.generation_defaults())

    def find_mismatch(self, policy: "GeneratorSource") -> str | None:
        """Say why this model could not read the token ids that a policy samples."""
        if self.response_continues_prompt != policy.response_continues_prompt:
            return "is not of the same kind (causal or encoder-decoder)"
        own = self.tokenizer.get_vocab()
        if others := policy.tokenizer.get_vocab().items() - own.items():
            token, number = min(others, key=lambda entry: entry[1])
            return f"has another tokenizer, in which {token!r} is not token {number}"
        if self.vocabulary < policy.vocabulary:
            return f"has only {self.vocabulary:,} of the {policy.vocabulary:,} that can be sampled"
        return None

    def room_after(self, prompt: Ids) -> int | None:
        """Return the most tokens that a response to this prompt can have, if there is a limit."""
        return self.context and self.context - len(self.start_ids or prompt)

    def check(self, text: Text, new_tokens: int = 0) -> None:
        self.check_ids(text.prompt)
        self.check_ids(text.response, self.vocabulary)
        prompt, response = len(text.prompt), len(text.response) + new_tokens
        needs: dict[hub.Part, int] = {"decoder": prompt + response}
        if not self.response_continues_prompt:
            needs = {"encoder": prompt, "decoder": len(self.start_ids) + response}
        for part, needed in needs.items():
            if (context := self._contexts[part]) is not None and needed > context:
                other = "generation.max_new_tokens" if new_tokens else "data.max_completion_tokens"
                raise UsageError(
                    f"a prompt of {prompt} tokens and a response of {response} exceed the model's "
                    f"context of {context}. Limit them with data.max_prompt_tokens and {other}."
                )

    def _require_language_model(self) -> None:
        model = self.settings.name
        if not isinstance(model, str):
            if not model.can_generate():
                raise UsageError(
                    f"{self.key}: a {type(model).__name__} cannot generate. Pass a language model."
                )
            return
        if not generates(self.config):
            raise UsageError(
                f"{self.key}: {self.name!r} is a {self.config.model_type} model, which does not "
                "generate text. It has to be a causal or an encoder-decoder model."
            )
