"""The lower layers of a text encoder, as BERTScore reads them."""

import logging
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, GPT2Tokenizer, RobertaTokenizer
from transformers.utils.hub import cached_file

from onetrunk.core.errors import UsageError
from onetrunk.model.loading import hub
from onetrunk.model.patches.libraries import without_load_report

logger = logging.getLogger(__name__)

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def encoder_source(key: str, name: str, layer: int) -> tuple[Any, Any]:
    """A tokenizer, and the config of a model whose output is that of `layer`."""
    with hub.loading(f"{key}.model", name, can_trust=False):
        config = AutoConfig.from_pretrained(name, **hub.UNTRUSTING)
        if layer > (layers := config.num_hidden_layers):
            raise UsageError(f"{key}.layer: {name!r} has only {layers} layers. Choose a lower one.")
        config.num_hidden_layers = layer
    return _tokenizer(f"{key}.model", name, config), config


def hollow_encoder(config: Any) -> Any:
    config = deepcopy(config)
    with torch.device("meta"):
        model = AutoModel.from_config(config, dtype=torch.float32, **hub.UNTRUSTING)
    if config.is_encoder_decoder:
        model = model.get_encoder()
        model.config.is_encoder_decoder = False
    return model


def load_encoder(key: str, name: str, config: Any) -> Any:
    if not _is_on_disk(name):
        logger.warning(f"{key}: downloading {name} for BERTScore.")
    return _model(f"{key}.model", name, config)


def _is_on_disk(name: str) -> bool:
    for file in _WEIGHT_FILES:
        with suppress(OSError):
            if cached_file(name, file, local_files_only=True):
                return True
    return False


def _tokenizer(key: str, name: str, config: Any) -> Any:
    tokenizer = hub.load_tokenizer(key, name, can_trust=False)
    if isinstance(tokenizer, GPT2Tokenizer | RobertaTokenizer):
        tokenizer = hub.load_tokenizer(key, name, can_trust=False, add_prefix_space=True)
    if tokenizer.pad_token is None:
        raise UsageError(f"{key}: {name!r} has no pad token. Choose an encoder such as RoBERTa.")
    context = hub.context_length(config, "encoder") or 2**31
    if tokenizer.model_max_length > context:
        tokenizer.model_max_length = context - 2  # RoBERTa's first two positions are not for text
    return tokenizer


def _model(key: str, name: str, config: Any) -> Any:
    with hub.loading(key, name, can_trust=False), without_load_report():
        options = hub.UNTRUSTING | hub.NO_HUB_KERNELS
        model, report = AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
    # A masked language model is saved without a pooler, which BERTScore does not read.
    if missing := sorted(part for part in report["missing_keys"] if "pooler" not in part):
        raise UsageError(f"{key}: {name!r} has no weights for {missing[0]}. Choose another model.")
    return model.get_encoder() if config.is_encoder_decoder else model
