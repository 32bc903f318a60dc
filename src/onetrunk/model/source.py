"""What is known of a model before its weights are loaded, and loading them."""

import json
from pathlib import Path
from typing import Any, get_args

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerBase,
)
from transformers.utils.peft_utils import find_adapter_config_file

from onetrunk import hub
from onetrunk.errors import UsageError
from onetrunk.model.config import ModelConfig
from onetrunk.model.saving import BASE_FOLDER
from onetrunk.types import Ids

_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")


class ModelSource:
    def __init__(self, settings: ModelConfig) -> None:
        self.settings = settings
        self.folder: Path | None = None  # where a saved critic may be
        self._adapter: str | None = None
        self._hub_options = {k: v for k, v in settings.load_kwargs.items() if k in _HUB_OPTIONS}
        self._file_options = _without(self._hub_options, "trust_remote_code")
        self._revision = settings.revision
        if isinstance(settings.name, str):
            self._name = self._base_name = hub.model_folder(settings.name)
            self.folder = Path(self._name) if Path(self._name).is_dir() else None
            with hub.loading("model.name", self._name):
                self._follow_adapter()
            with hub.loading("model.name", self._base_name):
                self._config, self._load_kwargs = AutoConfig.from_pretrained(
                    self._base_name,
                    revision=self._revision,
                    return_unused_kwargs=True,
                    **settings.load_kwargs,
                )
            self._require_language_model()
        else:
            self._config = settings.name.config
            self._name = self._base_name = settings.name.name_or_path
            if not settings.name.can_generate():
                kind = type(settings.name).__name__
                raise UsageError(f"model.name: a {kind} cannot generate. Pass a language model.")
        self.tokenizer = self._load_tokenizer()
        self._contexts = {p: hub.context_length(self._config, p) for p in get_args(hub.Part)}
        self._prompt_vocabulary = hub.part_config(self._config, "encoder").vocab_size
        self.vocabulary: int = self._config.get_text_config(decoder=True).vocab_size

    @property
    def response_continues_prompt(self) -> bool:
        return not self._config.is_encoder_decoder

    def state_bytes(self, tokens: int) -> int:
        """The size of one hidden state for each of so many tokens."""
        return 4 * tokens * getattr(self._config.get_text_config(decoder=True), "hidden_size", 0)

    def check_prompt(self, ids: Ids, new_tokens: int) -> None:
        if max(ids) >= self._prompt_vocabulary:
            raise UsageError(
                f"the tokenizer gives id {max(ids)}, but the model has {self._prompt_vocabulary} "
                "tokens. Set model.tokenizer to the model's own."
            )
        needs: dict[hub.Part, int] = {"encoder": len(ids), "decoder": new_tokens + 1}
        if self.response_continues_prompt:
            needs = {"decoder": len(ids) + new_tokens}
        for part, needed in needs.items():
            if (context := self._contexts[part]) is not None and needed > context:
                raise UsageError(
                    f"a prompt of {len(ids)} tokens and a response of {new_tokens} exceed the "
                    f"model's context of {context}. Set data.max_prompt_tokens, or lower "
                    "generation.max_new_tokens."
                )

    @property
    def base_is_stored(self) -> bool:
        """Whether loading the model by its name gives the weights and config that are trained."""
        how_it_runs = {*_HUB_OPTIONS, "attn_implementation", "use_safetensors"}
        is_changed = self.settings.random_init or self.settings.load_kwargs.keys() - how_it_runs
        if not isinstance(self.settings.name, str) or is_changed:
            return False
        return Path(self._base_name).name != BASE_FOLDER  # that one belongs to another run

    def load(self, device: torch.device) -> Any:
        """A transformers model in fp32, inside a peft model if the source is an adapter."""
        if not isinstance(self.settings.name, str):
            return self.settings.name.to(device=device, dtype=torch.float32)
        auto = AutoModelForCausalLM if self.response_continues_prompt else AutoModelForSeq2SeqLM
        options = {k: v for k, v in self._load_kwargs.items() if k in self.settings.load_kwargs}
        if getattr(self._config, "attn_logit_softcapping", None):
            self._config._attn_implementation = self.settings.load_kwargs.get(
                "attn_implementation", "eager"
            )  # SDPA cannot cap attention scores
        if self.settings.random_init:
            with hub.loading("model.name", self._name):
                return auto.from_config(self._config, dtype=torch.float32, **options).to(device)
        options |= {"config": self._config, "revision": self._revision, **self._hub_options}
        model = hub.load_weights("model.name", auto, self._base_name, **options).to(device)
        if self._adapter is None:
            return model
        from peft import PeftModel

        with hub.loading("model.name", self._adapter):
            return PeftModel.from_pretrained(
                model, self._adapter, revision=self.settings.revision, **self._file_options
            )

    def _follow_adapter(self) -> None:
        found = find_adapter_config_file(self._name, revision=self._revision, **self._file_options)
        if found:
            adapter = json.loads(Path(found).read_text(encoding="utf-8"))
            if not adapter.get("base_model_name_or_path"):
                raise UsageError(
                    f"model.name: the adapter {self._name!r} does not name its base model. "
                    "Load it with peft and pass the result as the model."
                )
            self._adapter, self._base_name = self._name, adapter["base_model_name_or_path"]
            self._revision = adapter.get("revision")
            if Path(self._name, BASE_FOLDER).is_dir():  # right even if the folder has moved
                self._base_name = str(Path(self._name, BASE_FOLDER))

    def _require_language_model(self) -> None:
        known = (
            MODEL_FOR_CAUSAL_LM_MAPPING
            if self.response_continues_prompt
            else MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        )
        if type(self._config) not in known and not hasattr(self._config, "auto_map"):
            raise UsageError(
                f"model.name: {self._name!r} is a {self._config.model_type} model, which does not "
                "generate text. Choose a causal or an encoder-decoder language model."
            )

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        given = self.settings.tokenizer
        if isinstance(given, str):
            options = _without(self._hub_options, "subfolder")
            return hub.load_tokenizer("model.tokenizer", hub.model_folder(given), **options)
        if given is not None:
            return given
        if not self._name:
            raise UsageError("model.tokenizer: this model was not loaded by name, so pass one.")
        try:
            return self._tokenizer_of(self._name, self.settings.revision)
        except UsageError:
            if self._adapter is None:
                raise
            return self._tokenizer_of(self._base_name, self._revision)

    def _tokenizer_of(self, name: str, revision: str | None) -> PreTrainedTokenizerBase:
        return hub.load_tokenizer("model.name", name, revision=revision, **self._hub_options)


def _without(options: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != key}
