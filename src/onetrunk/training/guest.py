"""Keeping a run from changing its caller's random generators and model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from onetrunk.config.schema import Config
from onetrunk.core.ops.randomness import restoring_globals
from onetrunk.engine import ranks
from onetrunk.engine.microbatches import ModelRunner
from onetrunk.methods.reward import RewardModellingConfig
from onetrunk.model.loading import hub
from onetrunk.model.loading.trainable import has_adapter


def restoring_generators() -> AbstractContextManager[object]:
    """Restore the global generators after the block, those of GPUs not yet used included."""
    if torch.cuda.is_available():
        torch.cuda.init()
    return restoring_globals()


def changes_kind(config: Config) -> bool:
    """Tell whether the result does not fit the caller's model, which then stays as it is."""
    adds_adapter = config.model.lora is not None and not has_adapter(config.model.name)
    return adds_adapter or _merges(config) or _gains_head(config)


def _merges(config: Config) -> bool:
    is_reward = isinstance(config.method, RewardModellingConfig)
    return has_adapter(config.model.name) and (config.model.lora is None or is_reward)


def _gains_head(config: Config) -> bool:
    model: Any = config.model.name
    is_scorer = type(model).__name__.endswith("ForSequenceClassification")
    is_reward = isinstance(config.method, RewardModellingConfig)
    return is_reward and not (is_scorer and model.config.num_labels == 1)


def with_stand_in(config: Config) -> Config:
    """Replace a model object by one with modules of its own around the same weights.

    The run can then round, freeze, move, shard and adapt it without the caller's noticing.
    """
    if isinstance(model := config.model.name, str):
        return config
    # Weights that would change for a model of another kind are copied.
    copied: set[torch.Tensor] = set()
    if _merges(config) or (_gains_head(config) and not config.model.lora):
        copied.update(model.parameters())
    elif isinstance(config.method, RewardModellingConfig) and config.model.lora:
        copied.update(hub.head_weights(model).values())
    aliases: dict[int, Any] = {id(buffer): buffer.detach() for buffer in model.buffers()}
    aliases |= {id(weight): _alias(weight, weight in copied) for weight in model.parameters()}
    settings = config.model.model_copy(update={"name": deepcopy(model, aliases)})
    return config.model_copy(update={"model": settings})


def _alias(weight: nn.Parameter, copies: bool) -> nn.Parameter:
    if type(weight) is not nn.Parameter:  # it is quantised, and so stays as it is
        return weight
    alias = nn.Parameter(weight.data.clone() if copies else weight.data, weight.requires_grad)
    vars(alias).update(vars(weight))
    return alias


@contextmanager
def handing_back(given: Config, stand_in: Any, runner: ModelRunner) -> Iterator[None]:
    """Give the caller's model what its stand-in has learned, also after a stop."""
    try:
        yield
    except BaseException as error:
        if ranks.is_shared(error):
            _copy_trained(given, stand_in, runner)
        raise
    _copy_trained(given, stand_in, runner)


@torch.no_grad()
def _copy_trained(given: Config, stand_in: Any, runner: ModelRunner) -> None:
    if isinstance(model := given.model.name, str) or changes_kind(given):
        return
    own = dict(model.named_parameters())
    for name, weight in stand_in.named_parameters():
        if weight.requires_grad and name in own:
            value, target = runner.engine.weight_store.held(weight).detach(), own[name]
            if value.shape != target.shape:  # a table has gained rows
                value = value[: len(target)]
            target.copy_(value)
