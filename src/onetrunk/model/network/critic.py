"""A critic that starts as a reward model."""

from dataclasses import replace

from torch import nn
from transformers import AutoModelForSequenceClassification

from onetrunk.core.errors import UsageError
from onetrunk.core.ops.precision import Numerics
from onetrunk.core.types import Text
from onetrunk.model.config import ModelConfig
from onetrunk.model.fast_paths.verify import enable_fast_paths
from onetrunk.model.loading import hub
from onetrunk.model.loading.generator import GeneratorSource, generates, generator_class
from onetrunk.model.loading.prepare import prepare_generator, trains_all
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.loading.trainable import without_wrapper
from onetrunk.model.loading.vocabulary import is_tied
from onetrunk.model.network.network import Critic, ValueHead
from onetrunk.model.patches.modules import disable_dropout

_KEY = "method.critic_from"


class RewardCritic:
    """It reads the policy's token ids, and trains in the same way as the policy."""

    def __init__(self, name: str, policy: GeneratorSource) -> None:
        way = ("top_layers", "lora", "precision", "quantization")
        trust = {k: v for k, v in policy.settings.load_kwargs.items() if k in hub.UNTRUSTING}
        alike = {key: getattr(policy.settings, key) for key in way}
        settings = ModelConfig(name=name, load_kwargs=trust, **alike)
        settings = settings.as_legacy(policy.settings.is_legacy)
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
        self.source = GeneratorSource(settings, _KEY)
        if self.source.vocabulary < policy.vocabulary:
            raise UsageError(f"{_KEY}: {name!r} has fewer tokens than the policy can sample.")

    def check(self, text: Text, new_tokens: int) -> None:
        try:
            self.source.check(text, new_tokens)
        except UsageError as error:
            raise UsageError(f"{_KEY}: {error}") from error

    def load(self, numerics: Numerics, shares: bool) -> Critic:
        source = self.source
        numerics = replace(numerics, quantization=source.settings.quantization)
        numerics = source.as_stored(numerics, source.settings)
        stored = numerics.for_loading(trains_all(source.settings))
        head = self._head(stored).float().requires_grad_(True)
        loaded, _ = source.load_as(generator_class(source), stored, any_head=True)
        wrapped, anatomy = prepare_generator(loaded, source.settings, numerics)
        model = without_wrapper(wrapped)
        output = model.get_output_embeddings()
        if not is_tied(model):
            output.requires_grad_(False)  # a critic gives states only
        disable_dropout(head)
        trunk, _ = enable_fast_paths(model, anatomy, numerics, shares=shares)
        # What sampling records is the work of the policy's frozen part, not of this one's.
        trunk.fast_paths = replace(trunk.fast_paths, frozen_encoder=False, frozen_blocks=range(0))
        return Critic(trunk, ValueHead(nn.Identity(), head))

    def _head(self, numerics: Numerics) -> nn.Module:
        model = self.source.load_as(AutoModelForSequenceClassification, numerics)[0]
        heads = {name.partition(".")[0] for name in hub.head_weights(model)}
        if len(heads) != 1:
            raise UsageError(f"{_KEY}: found no single score head in {type(model).__name__}.")
        return model.get_submodule(heads.pop())
