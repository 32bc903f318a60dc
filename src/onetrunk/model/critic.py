"""A critic that starts as a reward model."""

from dataclasses import replace

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from onetrunk import hub
from onetrunk.errors import UsageError
from onetrunk.model.anatomy import examine
from onetrunk.model.config import ModelConfig
from onetrunk.model.generator import GeneratorSource, generates, generator_class
from onetrunk.model.network import Critic, ValueHead
from onetrunk.model.source import ModelSource
from onetrunk.model.trainable import choose_trainable, without_wrapper
from onetrunk.model.tuning import disable_dropout, tune
from onetrunk.types import Text

_KEY = "method.critic_from"


class RewardCritic:
    """It reads the policy's token ids, and trains in the same way as the policy."""

    def __init__(self, name: str, policy: GeneratorSource) -> None:
        way = policy.settings
        settings = ModelConfig(name=name, top_layers=way.top_layers, lora=way.lora)
        self.name = name
        source = ModelSource(settings, _KEY)
        if not source.is_stored_classifier or source.config.num_labels != 1 or source.adapter:
            raise UsageError(f"{_KEY}: {name!r} is not a whole reward model with one output.")
        is_alike = source.config.is_encoder_decoder == policy.config.is_encoder_decoder
        same_ids = policy.tokenizer.get_vocab().items() <= source.tokenizer.get_vocab().items()
        if not (is_alike and same_ids and generates(source.config)):
            raise UsageError(
                f"{_KEY}: a critic reads the policy's tokens, so {name!r} needs the policy's "
                "tokenizer and kind of model. Train the reward model from the SFT run."
            )
        self._source = GeneratorSource(settings, _KEY)
        if self._source.vocabulary < policy.vocabulary:
            raise UsageError(f"{_KEY}: {name!r} has fewer tokens than the policy can sample.")

    def check(self, text: Text, new_tokens: int) -> None:
        try:
            self._source.check(text, new_tokens)
        except UsageError as error:
            raise UsageError(f"{_KEY}: {error}") from error

    def load(self, device: torch.device) -> Critic:
        head = self._head().to(device).requires_grad_(True)
        loaded = self._source.load_as(generator_class(self._source.config), any_head=True)[0]
        anatomy = examine(loaded.to(device).eval())
        model = without_wrapper(choose_trainable(loaded, anatomy, self._source.settings))
        output = model.get_output_embeddings()
        if output.weight is not model.get_input_embeddings().weight:
            output.requires_grad_(False)  # a critic gives states only
        disable_dropout(nn.ModuleList([model, head]))
        trunk, _ = tune(model, anatomy)
        # What sampling records is the work of the policy's frozen part, not of this one's.
        trunk.shortcuts = replace(trunk.shortcuts, frozen_encoder=False, frozen_blocks=range(0))
        return Critic(trunk, ValueHead(nn.Identity(), head))

    def _head(self) -> nn.Module:
        model = self._source.load_as(AutoModelForSequenceClassification)[0]
        heads = {name.partition(".")[0] for name in hub.head_weights(model)}
        if len(heads) != 1:
            raise UsageError(f"{_KEY}: found no single score head in {type(model).__name__}.")
        return model.get_submodule(heads.pop())
