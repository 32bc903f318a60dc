"""A reward model: a backbone of any kind with a one-output head, and the zero of its scores."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)

from onetrunk.core.errors import UsageError
from onetrunk.core.ops.precision import Numerics
from onetrunk.core.types import Ids, Text
from onetrunk.model.config import ModelConfig
from onetrunk.model.fast_paths.verify import warn_of_plain_path
from onetrunk.model.loading import hub
from onetrunk.model.loading.generator import generates, generator_class
from onetrunk.model.loading.lora import adapter_weights, add_adapter, add_token_rows
from onetrunk.model.loading.prepare import trains_all
from onetrunk.model.loading.saving import keep_as_stored, write_classifier
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.loading.staging import staging
from onetrunk.model.loading.trainable import has_adapter, merge_adapter, top_blocks
from onetrunk.model.loading.weights import Held, load_weights_into
from onetrunk.model.network.anatomy import calls_inside, stack_of, text_backbone
from onetrunk.model.network.classifier import Classifier, output_layer, probe_ids
from onetrunk.model.patches.library_kernels import checking_kernels
from onetrunk.model.patches.mixed_precision import mix_precision, under_autocast
from onetrunk.model.patches.modules import disable_dropout, use_fast_modules

_RIDGE = 1e-8  # of the states' mean square
_ZERO_POINT = "zero_point.json"


class BackboneSource(ModelSource):
    def __init__(self, settings: ModelConfig) -> None:
        super().__init__(settings)
        is_known = type(self.config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if not is_known and not hasattr(self.config, "auto_map"):
            raise UsageError(
                f"model.name: transformers has no sequence classifier for {self.config.model_type} "
                "models, so it could not load the result. Choose another backbone."
            )
        if settings.quantization and self.adapter:
            raise UsageError(
                "model.quantization: an adapter cannot be merged into quantised weights to start a "
                "reward model. Start from a whole model."
            )
        # Plain transformers needs a pad token to score a batch, and padding on the left would
        # move the positions of some families.
        self.tokenizer.padding_side = "right"
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token

    @property
    def is_causal(self) -> bool:
        """Whether a prompt's states are independent of the completion."""
        return generates(self.config) and not self.config.is_encoder_decoder

    @property
    def loads_as_classifier(self) -> bool:
        """Whether it is loaded by name as a classifier, with no language adapter to merge."""
        is_named = isinstance(self.settings.name, str)
        return is_named and (self.is_stored_classifier or not self.adapter)


def prepare_classifier(
    model: Any, training: ModelConfig | None, numerics: Numerics, rows: Sequence[int] = ()
) -> None:
    """Set what trains, dropout and precision. Without `training`, freeze everything."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):  # each half of a T5 has a config of its own
            part.config.get_text_config().use_cache = False
    with checking_kernels(model, numerics):
        disable_dropout(model)
        if training is None:
            model.requires_grad_(False)
        else:
            _choose_trainable(model, training, numerics, rows)
        mix_precision(model, output_layer(model)[1], numerics)
    use_fast_modules(model)


class RewardModel:
    def __init__(
        self, source: BackboneSource, numerics: Numerics, trains: bool, shares: bool = False
    ) -> None:
        self.tokenizer = source.tokenizer
        training = source.settings if trains else None
        model, new = _load_classifier(source, numerics.for_loading(trains_all(training)))
        self.model = model
        model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        model.config.id2label, model.config.label2id = {0: "reward"}, {"reward": 0}
        model.config.problem_type = "regression"  # so that a pipeline applies no sigmoid

        path, output = output_layer(model)
        if output is None:
            raise UsageError(f"model.name: {type(model).__name__} has no linear output layer.")
        if f"{path}.weight" in new:
            nn.init.normal_(output.weight, std=(output.in_features + 1) ** -0.5)
        prepare_classifier(model, training, numerics, source.added_ids)
        self._stored_files = source.stored_files
        self._unrounds = numerics.is_mixed and not source.settings.is_legacy
        self.output: Any = output_layer(model)[1]  # a copy, if an adapter trains it whole
        self.network = Classifier(
            "model.name", model, numerics.tolerance, source.settings.is_legacy
        )
        self.fast_paths = {"shared_prompts": self.network.can_share_prompts()} if shares else {}
        if not all(self.fast_paths.values()):
            warn_of_plain_path("shared_prompts", model)

    def save(self, folder: Path, merge: bool = True) -> None:
        """Save the model with adapters merged or left out, so that transformers alone loads it."""
        with staging(folder) as stage:
            write_classifier(self.model, stage, merge)
            self.tokenizer.save_pretrained(stage)
            keep_as_stored(self.model, stage, self._stored_files, self._unrounds)


def _load_classifier(source: BackboneSource, numerics: Numerics) -> tuple[Any, set[str]]:
    """Load the model as a one-output classifier. Also return its new weights' names."""
    if source.loads_as_classifier:
        source.config.num_labels = 1
        model, new = source.load_as(AutoModelForSequenceClassification, numerics, any_head=True)
    else:
        model, new = source.load_as(generator_class(source), numerics)
    model = merge_adapter(model, source.settings.is_legacy) if has_adapter(model) else model
    if type(model).__name__.endswith("ForSequenceClassification") and model.config.num_labels == 1:
        return model, new
    config = deepcopy(model.config)
    config.num_labels = 1
    kind = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    options = {"config": config, "state_dict": model.state_dict(), "dtype": numerics.dtype}
    model, new = hub.load_weights(source.key, kind, None, any_head=True, **options)
    return model.to(numerics.device), new


def _choose_trainable(
    model: Any, settings: ModelConfig, numerics: Numerics, rows: Sequence[int]
) -> None:
    head = list(hub.head_weights(model).values())
    backbone = model.base_model if settings.is_legacy else text_backbone(model)
    parts, after_blocks = [backbone], []
    if settings.top_layers:
        blocks = stack_of(model.get_decoder() if model.config.is_encoder_decoder else backbone)
        if blocks is None:
            raise UsageError(f"model.top_layers: {type(model).__name__} has no stack of blocks.")
        parts = top_blocks(blocks, settings.top_layers)
        with calls_inside(backbone) as calls, torch.no_grad(), under_autocast(model, numerics):
            ids = torch.tensor([probe_ids(model, 2)], device=model.device)
            model(input_ids=ids, attention_mask=torch.ones_like(ids))
        called = [module for module, _ in calls]
        later = called[called.index(blocks[-1]) + 1 :]
        after_blocks = [module for module in later if not any(module.children())]
    if settings.lora is None:
        chosen = [weight for part in parts + after_blocks for weight in part.parameters()]
    else:
        pooler = getattr(backbone, "pooler", None)  # trained whole, with the head
        inside = [child for part in parts for child in part.children() if child is not pooler]
        adapter = add_adapter(model, inside, settings)
        add_token_rows(model, adapter, () if settings.top_layers else rows, head_only=False)
        chosen = adapter_weights(model, adapter, [model])
        in_head = hub.head_weights(model).items()
        head = [weight for name, weight in in_head if ".original_module." not in name]
    model.requires_grad_(False)
    for weight in chosen + head:
        weight.requires_grad_(True)


def write_zero_point(folder: Path, texts: Sequence[Text]) -> None:
    """Store the centring texts, so that a checkpoint can be exported without the data."""
    (folder / _ZERO_POINT).write_text(json.dumps([text.ids for text in texts]))


def read_zero_point(folder: Path) -> list[Ids]:
    return json.loads((folder / _ZERO_POINT).read_text())


@torch.no_grad()
def centred_weights(
    output: nn.Linear, weights: Mapping[str, Held], score: Callable[[], Tensor]
) -> dict[str, Tensor]:
    """Compute the output layer's weights under which `score()` averages 0."""
    own = {name: weight.detach() for name, weight in weights.items()}
    if "bias" in own:
        return {"bias": own["bias"] - score().mean()}
    # With the layer's input in place of its output, the model pools states as it would scores.
    with output.register_forward_hook(lambda _module, inputs, _scores: inputs[0]):
        states = score().cpu().double()
    weight = own["weight"].cpu().double()
    shift = (states @ weight[0]).mean() * _steadiest_direction(states)
    return {"weight": (weight - shift).to(own["weight"])}


def _steadiest_direction(states: Tensor) -> Tensor:
    """Find a stand-in for a bias: the mix of features that averages 1 and varies least."""
    second_moment = states.T @ states / len(states)
    ridge = _RIDGE * second_moment.trace() * torch.eye(len(second_moment))
    direction = torch.linalg.solve(second_moment + ridge, states.mean(0))
    return direction / (direction @ states.mean(0))


@contextmanager
def using(weights: Mapping[str, Held], values: dict[str, Tensor]) -> Iterator[None]:
    """Give the weights these values temporarily, and then restore their own."""
    own = {name: weight.detach().clone() for name, weight in weights.items()}
    load_weights_into(weights, own | values)
    try:
        yield
    finally:
        load_weights_into(weights, own)
