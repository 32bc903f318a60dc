"""What is known of a model before its weights are loaded, and loading them."""

import json
import logging
from contextlib import suppress
from copy import deepcopy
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
from onetrunk.model.loading.identity import ModelFiles
from onetrunk.model.loading.quantized import quantization_config
from onetrunk.model.loading.trainable import without_wrapper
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
        self._adapter_task: str | None = None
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
        self._require_usable_weights()
        if isinstance(settings.name, str) and getattr(self.config, "attn_logit_softcapping", None):
            # SDPA cannot cap attention scores.
            chosen = settings.load_kwargs.get("attn_implementation", "eager")
            self.config._attn_implementation = chosen
        self.tokenizer = self._load_tokenizer()
        self._input_vocabulary: int = hub.part_config(self.config, "encoder").vocab_size

    def check_ids(self, ids: Ids, vocabulary: int | None = None) -> None:
        vocabulary = vocabulary or self._input_vocabulary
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
        return self._adapter_task == "SEQ_CLS" or any(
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
        config, given = deepcopy(self.config), self.settings.name
        # A GPU's kernels keep about as much as SDPA.
        config._attn_implementation = "eager" if self.attention == "eager" else None
        text = config.get_text_config()
        if getattr(text, "sliding_window", None):
            text.sliding_window = _SHORT_WINDOW
        with torch.device("meta"):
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
        if not isinstance(self.settings.name, str):
            if numerics.is_mixed:  # `mix_precision` moves it, once it is known what to round
                return self.settings.name, set()
            return self.settings.name.to(numerics.device, torch.float32), set()
        options: dict[str, Any] = self._load_options | {"dtype": numerics.dtype}
        if self.settings.random_init:
            with hub.loading(self.key, self.name):
                model = auto_class.from_config(self.config, **options | self._trust)
            return model.to(numerics.device), set(model.state_dict())
        if self.adapter and self._folder:
            require_same_base(self.key, self._folder, self.base_files)
        options |= {"config": self.config, "revision": self._revision, **self._hub_options}
        if numerics.quantization or numerics.device.type != "cpu":
            options["device_map"] = {"": numerics.device}
        if numerics.quantization:
            hollow = self.hollow_as(auto_class)
            options["quantization_config"] = quantization_config(hollow, numerics)
        model, new = hub.load_weights(
            self.key, auto_class, self._base_name, any_head=any_head, **options
        )
        keep_differentiable(model)
        if self.adapter is None:
            return model, new
        from peft import PeftModel

        with hub.loading(self.key, self.adapter):
            options = {"revision": self.settings.revision, **self._file_options}
            return PeftModel.from_pretrained(model, self.adapter, **options), set()

    def generation_defaults(self) -> GenerationConfig:
        if not isinstance(self.settings.name, str):
            return self.settings.name.generation_config
        if not self.settings.random_init:
            with suppress(OSError):  # many models have no such file
                options = {"revision": self._revision, **self._file_options}
                return GenerationConfig.from_pretrained(self._base_name, **options)
        return GenerationConfig.from_model_config(self.config)

    @property
    def _load_options(self) -> dict[str, Any]:
        """Those of `load_kwargs` that the config did not take."""
        return {k: v for k, v in self._load_kwargs.items() if k in self.settings.load_kwargs}

    def _require_usable_weights(self) -> None:
        if getattr(self.config, "quantization_config", None):
            raise UsageError(
                f"{self.key}: {self.name!r} is already quantised. Name the unquantised model, "
                "and set quantization to nf4 or int8."
            )
        if self.settings.quantization:
            require_extra("quantization", "bitsandbytes")

    def _follow_adapter(self) -> None:
        found = find_adapter_config_file(self.name, revision=self._revision, **self._file_options)
        if found:
            adapter = json.loads(Path(found).read_text(encoding="utf-8"))
            if not adapter.get("base_model_name_or_path"):
                raise UsageError(
                    f"{self.key}: the adapter {self.name!r} does not name its base model. "
                    "Load it with peft and pass the result as the model."
                )
            self.adapter, self._base_name = self.name, adapter["base_model_name_or_path"]
            self._revision, self._adapter_task = adapter.get("revision"), adapter.get("task_type")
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
