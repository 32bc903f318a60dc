"""What is known of a model before its weights are loaded, and loading them."""

import logging
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from onetrunk.core.errors import UsageError
from onetrunk.core.files import BASE_FOLDER
from onetrunk.core.ops.precision import Numerics
from onetrunk.core.types import Ids
from onetrunk.core.versions import require_extra
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading import hub
from onetrunk.model.loading.adapter_base import require_same_base
from onetrunk.model.loading.adapter_files import AdapterFiles
from onetrunk.model.loading.identity import ModelFiles
from onetrunk.model.loading.lora import require_no_shared_table
from onetrunk.model.loading.manifest import MANIFEST, require_whole
from onetrunk.model.loading.quantized import StoredQuantization, quantization_config
from onetrunk.model.loading.trainable import find_trained_names, has_adapter, without_wrapper
from onetrunk.model.loading.vocabulary import Vocabulary
from onetrunk.model.patches.libraries import loading_in_fp32
from onetrunk.model.patches.modules import keep_differentiable

logger = logging.getLogger(__name__)

_KERNEL_OPTIONS = ("use_kernels", "kernel_config")
_RUN_OPTIONS = ("attn_implementation", "experts_implementation", "use_safetensors")
_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")
# A text that is longer than the window needs a mask, and so must the few tokens of a trace.
_SHORT_WINDOW = 4


class ModelSource:
    def __init__(self, settings: ModelConfig, key: str = "model.name") -> None:
        self.key = key
        self.settings = settings
        self._folder: Path | None = None
        self.adapter: str | None = None
        self.adapter_files: AdapterFiles | None = None
        options = hub.UNTRUSTING | _without(settings.load_kwargs, *_KERNEL_OPTIONS)
        if any(map(settings.load_kwargs.get, _KERNEL_OPTIONS)):
            logger.warning(
                "model.load_kwargs: kernels from the hub stay off, since some have no backward "
                "pass. Remove use_kernels and kernel_config."
            )
        self._hub_options = {k: v for k, v in options.items() if k in _HUB_OPTIONS}
        self._trust = {"trust_remote_code": options["trust_remote_code"]}
        self._file_options = _without(self._hub_options, "trust_remote_code")
        self._revision = settings.revision
        if isinstance(settings.name, str):
            self.name = self._base_name = hub.model_folder(settings.name)
            self._folder = Path(self.name) if Path(self.name).is_dir() else None
            with hub.loading(self.key, self.name):
                self._follow_adapter()
            with hub.loading(self.key, self._base_name):
                self.config, self._load_kwargs = AutoConfig.from_pretrained(
                    self._base_name,
                    revision=self._revision,
                    return_unused_kwargs=True,
                    **options,
                )
        else:
            self.config, self._load_kwargs = settings.name.config, {}
            self.name = self._base_name = settings.name.name_or_path
        self._stored_quantization = self._find_stored_quantization()
        if settings.quantization:
            require_extra("quantization", "bitsandbytes")
        if self.adapter_files and self.adapter_files.is_classifier:
            self.config.num_labels = self.adapter_files.labels or self.config.num_labels
        if isinstance(settings.name, str) and getattr(self.config, "attn_logit_softcapping", None):
            # SDPA cannot cap attention scores.
            chosen = settings.load_kwargs.get("attn_implementation", "eager")
            self.config._attn_implementation = chosen
        self.tokenizer = self._load_tokenizer()
        rows = hub.part_config(self.config, "encoder").vocab_size
        self.table = Vocabulary(self.tokenizer, rows, self._find_fixed_rows(rows))

    @cached_property
    def added_ids(self) -> list[int]:
        """The tokens that are new to frozen tables: in spare rows, or in rows that they grow by."""
        if self.settings.recorded_added_ids is not None:
            return self.settings.recorded_added_ids
        if self.settings.is_legacy or self.settings.way_of_training == "full":
            return []
        has_other_tokenizer = self.settings.tokenizer is not None and self.name
        return self.table.find_new_ids(self._load_own_tokenizer if has_other_tokenizer else None)

    @property
    def whole_modules(self) -> list[str]:
        """The names of the modules that an adapter holds whole."""
        if self.adapter_files:
            return self.adapter_files.whole_modules
        if has_adapter(given := self.settings.name):
            return getattr(given.active_peft_config, "modules_to_save", None) or []  # type: ignore[union-attr]
        return self.settings.lora.modules if self.settings.lora else []

    def as_stored(self, numerics: Numerics, training: ModelConfig | None) -> Numerics:
        """Return the numerics in which it runs: quantised if it is stored so and stays frozen."""
        kind = self._stored_quantization and self._stored_quantization.kind
        if kind and (training is None or training.lora):
            return replace(numerics, quantization=kind)
        if kind and self.is_given:
            raise UsageError(f"{self.key}: quantised weights cannot train. Set model.lora.")
        return numerics

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint needs beside the config to set this model up again."""
        return {"is_legacy": self.settings.is_legacy, "added_ids": self.added_ids}

    def check_ids(self, ids: Ids, vocabulary: int | None = None) -> None:
        vocabulary = vocabulary or self.table.rows
        if max(ids, default=0) >= vocabulary:
            raise UsageError(
                f"the tokenizer gives id {max(ids)}, but the model has {vocabulary} tokens. "
                "Set model.tokenizer to the model's own."
            )

    @property
    def is_given(self) -> bool:
        """Whether the model was passed as an object, and not by its name."""
        return not isinstance(self.settings.name, str)

    @property
    def is_stored_classifier(self) -> bool:
        return bool(self.adapter_files and self.adapter_files.is_classifier) or any(
            name.endswith("ForSequenceClassification") for name in self.config.architectures or ()
        )

    @property
    def base_is_stored(self) -> bool:
        """Whether loading the model by its name gives the weights and config that are trained."""
        how_it_runs = {*_HUB_OPTIONS, *_KERNEL_OPTIONS, *_RUN_OPTIONS}
        is_changed = self.settings.random_init or self.settings.load_kwargs.keys() - how_it_runs
        if not isinstance(self.settings.name, str) or is_changed:
            return False
        return Path(self._base_name).name != BASE_FOLDER  # that one belongs to another run

    @property
    def base_files(self) -> ModelFiles:
        return ModelFiles(self._base_name, self._revision, self.settings.load_kwargs)

    @property
    def stored_files(self) -> ModelFiles | None:
        """The files from which the weights are loaded, if there are any."""
        return None if self.is_given or self.settings.random_init else self.base_files

    def find_beside_weights(self, file: Path) -> Path | None:
        """Find a file that was saved with the weights, if those are to be loaded."""
        if self.is_given or self.settings.random_init:
            return None
        with suppress(OSError):  # most models have no such file
            options = {"revision": self.settings.revision, **self._file_options}
            if found := cached_file(self.name, file.as_posix(), **options):
                return Path(found)
        return None

    @property
    def attention(self) -> str | None:
        """The implementation that was asked for. None leaves the choice to transformers."""
        return self._load_options.get("attn_implementation", self.config._attn_implementation)

    def hollow_as(self, auto_class: Any) -> Any:
        """Build the model on the meta device, without any adapter."""
        with torch.device("meta"):
            model = self._build_hollow(auto_class)
            self.table.resize(model)
        if not (self.adapter or has_adapter(self.settings.name)):  # before the weights load
            require_no_shared_table(model, self.whole_modules)
        return model

    def _build_hollow(self, auto_class: Any) -> Any:
        config, given = deepcopy(self.config), self.settings.name
        vars(config).pop("quantization_config", None)
        # A GPU's kernels keep about as much as SDPA.
        config._attn_implementation = "eager" if self.attention == "eager" else None
        text = config.get_text_config()
        if getattr(text, "sliding_window", None):
            text.sliding_window = _SHORT_WINDOW
        if isinstance(given, str):
            with hub.loading(self.key, self.name):
                return auto_class.from_config(config, dtype=torch.float32, **self._trust)
        with suppress(ValueError):  # the user's own class is not registered
            return auto_class.from_config(config, dtype=torch.float32, **self._trust)
        return type(without_wrapper(given))(config)

    def load_as(
        self, auto_class: Any, numerics: Numerics, any_head: bool = False
    ) -> tuple[Any, set[str]]:
        """Load the model and any adapter onto the device. Also return its new weights' names."""
        if not isinstance(given := self.settings.name, str):
            self.table.resize(given)
            keep_differentiable(given)
            # `mix_precision` moves it, once it is known what to round.
            if numerics.is_mixed or self._stored_quantization:
                return given, set()
            return given.to(numerics.device, torch.float32), set()
        if self.settings.random_init:
            options: dict[str, Any] = self._load_options | {"dtype": numerics.dtype} | self._trust
            with hub.loading(self.key, self.name):
                model = auto_class.from_config(self.config, **options)
            self.table.resize(model)
            return model.to(numerics.device), set(model.state_dict())
        for folder in map(Path, {self.name, self._base_name}):
            if (folder / MANIFEST).is_file():
                require_whole(folder)
        if self.adapter and self._folder:
            require_same_base(self.key, self._folder, self.base_files)
        brings_head = bool(self.adapter_files and self.adapter_files.labels)
        model, new = self._load_base(auto_class, numerics, any_head or brings_head)
        self.table.resize(model)
        keep_differentiable(model)
        if self.adapter is None:
            return model, new
        from peft import PeftModel

        if self.adapter_defaults:
            model.generation_config = deepcopy(self.adapter_defaults)
        with hub.loading(self.key, self.adapter):
            options = {"revision": self.settings.revision, **self._file_options}
            return PeftModel.from_pretrained(model, self.adapter, **options), set()

    def _load_base(
        self, auto_class: Any, numerics: Numerics, any_head: bool
    ) -> tuple[Any, set[str]]:
        options: dict[str, Any] = self._load_options | {"dtype": numerics.dtype}
        options |= {"config": self.config, "revision": self._revision, **self._hub_options}
        stored = self._stored_quantization
        if numerics.quantization or stored or numerics.device.type != "cpu":
            options["device_map"] = {"": numerics.device}
        if stored:
            options["config"] = deepcopy(self.config)
            options["config"].quantization_config = stored.for_loading(numerics)
        elif numerics.quantization:
            hollow = self.hollow_as(auto_class)
            options["quantization_config"] = quantization_config(
                hollow, numerics, self.whole_modules
            )
        trained = partial(find_trained_names, self.settings, self.whole_modules)
        may_round = numerics.is_mixed and not self.settings.is_legacy
        with loading_in_fp32(trained) if may_round else nullcontext():
            model, new = hub.load_weights(
                self.key, auto_class, self._base_name, any_head=any_head, **options
            )
        if stored:
            stored.finish_loading(model, numerics)
        return model, new

    def _find_fixed_rows(self, stored: int) -> int | None:
        """Return the size of the embedding, if added tokens cannot change it."""
        if self.adapter_files and self.adapter_files.vocabulary:
            return self.adapter_files.vocabulary
        is_one_table = hub.part_config(self.config, "decoder").vocab_size == stored
        is_fixed = self.settings.is_legacy or has_adapter(self.settings.name) or not is_one_table
        return stored if is_fixed else None

    @cached_property
    def adapter_defaults(self) -> GenerationConfig | None:
        """The generation config that was saved with the adapter, and replaces its base's."""
        found = self.adapter and self.find_beside_weights(Path("generation_config.json"))
        return GenerationConfig.from_pretrained(found.parent) if found else None

    def generation_defaults(self) -> GenerationConfig:
        if not isinstance(self.settings.name, str):
            return self.settings.name.generation_config
        if self.adapter_defaults:
            return self.adapter_defaults
        if not self.settings.random_init:
            with suppress(OSError):  # many models have no such file
                options = {"revision": self._revision, **self._file_options}
                return GenerationConfig.from_pretrained(self._base_name, **options)
        return GenerationConfig.from_model_config(self.config)

    @property
    def _load_options(self) -> dict[str, Any]:
        """Those of `load_kwargs` that the config did not take."""
        return {k: v for k, v in self._load_kwargs.items() if k in self.settings.load_kwargs}

    def _find_stored_quantization(self) -> StoredQuantization | None:
        if not (found := getattr(self.config, "quantization_config", None)):
            return None
        if not self.is_given:
            del self.config.quantization_config
        if self.settings.random_init:
            return None
        stored = StoredQuantization(self.key, self.name, found)
        if self.settings.quantization not in (None, stored.kind):
            raise UsageError(
                f"{self.key}: {self.name!r} is already quantised ({stored.kind or stored.method}). "
                "Remove quantization, or name the unquantised model."
            )
        if self.is_given and stored.kind is None:
            raise UsageError(
                f"{self.key}: {stored.method} weights are unpacked as they load. Give the model's "
                "name in place of the object."
            )
        return stored

    def _follow_adapter(self) -> None:
        found = find_adapter_config_file(self.name, revision=self._revision, **self._file_options)
        if found:
            files = ModelFiles(self.name, self._revision, self.settings.load_kwargs)
            self.adapter_files = AdapterFiles(Path(found), files)
            adapter = self.adapter_files.settings
            if not adapter.get("base_model_name_or_path"):
                raise UsageError(
                    f"{self.key}: the adapter {self.name!r} does not name its base model. "
                    "Load it with peft and pass the result as the model."
                )
            self.adapter, self._base_name = self.name, adapter["base_model_name_or_path"]
            self._revision = adapter.get("revision")
            if Path(self.name, BASE_FOLDER).is_dir():  # right even if the folder has moved
                self._base_name = str(Path(self.name, BASE_FOLDER))

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        given = self.settings.tokenizer
        if isinstance(given, str):
            options = _without(self._hub_options, "subfolder")
            return hub.load_tokenizer("model.tokenizer", hub.model_folder(given), **options)
        if given is not None:
            return deepcopy(given)  # training may give it a pad token or a chat template
        if not self.name:
            raise UsageError("model.tokenizer: this model was not loaded by name, so pass one.")
        return self._load_own_tokenizer()

    def _load_own_tokenizer(self) -> PreTrainedTokenizerBase:
        try:
            return self._load_tokenizer_from(self.name, self.settings.revision)
        except UsageError:
            if self.adapter is None:
                raise
            return self._load_tokenizer_from(self._base_name, self._revision)

    def _load_tokenizer_from(self, name: str, revision: str | None) -> PreTrainedTokenizerBase:
        return hub.load_tokenizer(self.key, name, revision=revision, **self._hub_options)


def _without(options: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in keys}
