"""From a checkpoint to a plain model folder, without the run's data or rewards."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from onetrunk.config.load import load_sections
from onetrunk.config.runs import sections_of, trains_reward_model
from onetrunk.config.save import is_placeholder
from onetrunk.core.config_base import Section
from onetrunk.core.errors import UsageError
from onetrunk.engine.checkpoint import Checkpoint
from onetrunk.engine.memory.hardware import default_device
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.loading.weights import load_weights_into, unstored_weights
from onetrunk.model.network.classifier import ClassifierPass
from onetrunk.model.network.reward_model import (
    BackboneSource,
    RewardModel,
    centred_weights,
    read_zero_point,
    using,
)
from onetrunk.model.network.trunk import CRITIC_PARTS, Roles, Trunk
from onetrunk.training.run_folder.experiment import changed_models, identity_of
from onetrunk.training.run_folder.folder import RunFolder


class Base(Section):
    model: ModelConfig


def loading_flags(flags: Sequence[str]) -> list[str]:
    """Those that say how to load a model, and not which."""
    return [flag for flag in flags if flag[2:].replace("-", "_").startswith("model.load_kwargs")]


def rebuild(run: Path, checkpoint: Checkpoint, target: Path, flags: Sequence[str]) -> None:
    """Writes what the run would have saved as `model/`, had it ended at this step."""
    shared, sections = RunFolder(run).checkpoints.shared, sections_of(run)
    if not shared.is_dir():
        raise UsageError(f"{shared} is missing. Resuming the run writes it again.")
    settings = _base_settings(sections["model"], shared, checkpoint, flags)
    if trains_reward_model(sections):
        _reward_model(settings, shared, checkpoint, target)
    else:
        _policy(settings, sections["method"].get("critic_from") or "", checkpoint, target)


def _base_settings(
    model: dict[str, Any], shared: Path, checkpoint: Checkpoint, flags: Sequence[str]
) -> ModelConfig:
    was_object = is_placeholder(model["name"])
    model = (
        model | {"tokenizer": str(shared)} | ({"name": str(shared / "model")} if was_object else {})
    )
    model["load_kwargs"].pop("trust_remote_code", None)  # a run folder may be someone else's
    settings = load_sections(Base, {"model": model}, flags).model
    if was_object and settings.name == str((shared / "model").absolute()):
        return settings
    ModelSource(settings)  # says why, if it cannot be loaded at all
    then = {"model.name": checkpoint.state.values["experiment"]["models"]["model.name"]}
    for change in changed_models(
        then, {"model.name": identity_of("model.name", settings.name, settings)}
    ):
        raise UsageError(
            f"{checkpoint.folder} holds only what was trained, and its base has changed.\n"
            f"  {change}\nName the original with `onetrunk export --model.name`."
        )
    return settings


def _policy(settings: ModelConfig, critic_from: str, checkpoint: Checkpoint, target: Path) -> None:
    """On the CPU, since the GPU may still be training. An adapter is the same on any base."""
    settings = settings.model_copy(update={"quantization": None})
    trunk = Trunk(GeneratorSource(settings), Roles(), settings.numerics(torch.device("cpu")))
    stored = checkpoint.state.tensors["weights"]
    load_weights_into(unstored_weights(dict(trunk.network.named_parameters()), settings), stored)
    critic = {name: stored[name] for name in stored if name.startswith(CRITIC_PARTS)}
    trunk.save(target, critic, critic_from)


@torch.no_grad()
def _reward_model(
    settings: ModelConfig, shared: Path, checkpoint: Checkpoint, target: Path
) -> None:
    model = RewardModel(BackboneSource(settings), settings.numerics(default_device()), trains=True)
    values, tensors = checkpoint.state
    weights = dict(model.network.named_parameters())
    load_weights_into(unstored_weights(weights, settings), tensors["weights"])
    texts = read_zero_point(shared)
    work = ClassifierPass(texts, values["plan"]["settings"]["micro_batch_tokens"])
    output = dict(model.output.named_parameters())
    centring = centred_weights(model.output, output, lambda: model.network(work)) if texts else {}
    with using(output, centring):
        model.save(target)
