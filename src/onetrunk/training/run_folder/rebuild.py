"""Choosing among a run's weights, and turning a checkpoint into a plain model folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from onetrunk.config.load import load_sections
from onetrunk.config.runs import saved_models, sections_of, trains_reward_model
from onetrunk.config.save import is_placeholder
from onetrunk.config.trust import is_risky_option
from onetrunk.core.config_base import Section
from onetrunk.core.errors import UsageError, suggest
from onetrunk.engine.checkpoint import Checkpoint
from onetrunk.engine.memory.hardware import default_device
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.manifest import find_damage, require_whole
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
from onetrunk.training.run_folder.experiment import (
    changed_model_settings,
    changed_models,
    identity_of,
)
from onetrunk.training.run_folder.folder import REPLACED, RunFolder


def stored_weights(run: Path, choice: str | None) -> Path | Checkpoint:
    """Find the weights that `--checkpoint` means: by default the newest that the run has."""
    folder = RunFolder(run)
    saved, steps = saved_models(run), folder.checkpoints.steps()
    if choice is None and "model" in saved:
        step = folder.record_of(folder.model).get("step", -1)
        if steps and steps[-1] > step:
            newest = folder.checkpoints.newest_whole()
            if newest and newest.state.values["step"] > step:
                return newest
        choice = "model"
    elif choice is None and saved and not steps:  # it keeps no checkpoints, and was killed
        choice = "best"
    if choice is not None and choice in saved:
        require_whole(run / choice)
        return run / choice
    if choice in (None, "last") and (newest := folder.checkpoints.newest_whole()):
        return newest
    number = Path(choice or "").name.removeprefix("step-")
    if number.isdecimal() and int(number) in steps:
        return folder.checkpoints.at(int(number))
    if not saved and not steps:
        old = f" The run that it replaces is in {run / REPLACED}." * (run / REPLACED).is_dir()
        raise UsageError(f"{run} has saved neither a model nor a checkpoint yet.{old}")
    known = [*saved, *map(str, steps), *["last"] * bool(steps)]
    raise UsageError(f"--checkpoint: {run} has no {choice!r}. {suggest(str(choice), known)}")


class Base(Section):
    model: ModelConfig


def loading_flags(flags: Sequence[str]) -> list[str]:
    """Keep the flags that say how to load a model, and not which."""
    return [flag for flag in flags if flag[2:].replace("-", "_").startswith("model.load_kwargs")]


def rebuild(run: Path, checkpoint: Checkpoint, target: Path, flags: Sequence[str]) -> None:
    """Write what the run would have saved as `model/`, had it ended at this step."""
    shared, sections = RunFolder(run).checkpoints.shared, sections_of(run)
    if not shared.is_dir():
        raise UsageError(f"{shared} is missing. Resuming the run writes it again.")
    if damage := find_damage(shared, may_be_edited=False):
        raise UsageError(f"{shared} is damaged: {damage}. Resuming the run writes it again.")
    settings = _base_settings(sections["model"], shared, checkpoint, flags)
    settings = as_in_checkpoint(settings, checkpoint)
    if trains_reward_model(sections):
        _rebuild_reward_model(settings, shared, checkpoint, target)
    else:
        _rebuild_policy(settings, sections["method"].get("critic_from") or "", checkpoint, target)


def as_in_checkpoint(settings: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """Have the model set up as it was in this run. The first release recorded nothing of that."""
    record = checkpoint.state.values.get("model", {})
    return settings.as_legacy(record.get("is_legacy", True)).with_added_ids(record.get("added_ids"))


def _base_settings(
    model: dict[str, Any], shared: Path, checkpoint: Checkpoint, flags: Sequence[str]
) -> ModelConfig:
    was_object = is_placeholder(model["name"])
    model = model | {"tokenizer": str(shared)}
    if was_object:
        model["name"] = str(shared / "model")
    # A run folder may be someone else's.
    options = {k: v for k, v in model["load_kwargs"].items() if not is_risky_option(k, v)}
    settings = load_sections(Base, {"model": model | {"load_kwargs": options}}, flags).model
    for change in changed_model_settings(checkpoint.state.values["experiment"], settings):
        raise UsageError(
            f"{checkpoint.folder} was trained with other settings than the run's config.yaml "
            f"has now.\n  {change}\nUndo that edit."
        )
    if was_object and settings.name == str((shared / "model").absolute()):
        return settings
    ModelSource(settings)  # says why, if it cannot be loaded at all
    then = {"model.name": checkpoint.state.values["experiment"]["models"]["model.name"]}
    now = {"model.name": identity_of("model.name", settings.name, settings)}
    for change in changed_models(then, now):
        raise UsageError(
            f"{checkpoint.folder} holds only what was trained, and its base has changed.\n"
            f"  {change}\nName the original with `onetrunk export --model.name`."
        )
    return settings


def _rebuild_policy(
    settings: ModelConfig, critic_from: str, checkpoint: Checkpoint, target: Path
) -> None:
    """Rebuild a policy on the CPU, as the GPU may be training. An adapter fits any base."""
    settings = settings.model_copy(update={"quantization": None})
    source = GeneratorSource(settings)
    source.end_of_turn_ids = checkpoint.state.values.get("model", {}).get("end_of_turn_ids", [])
    numerics = source.as_stored(settings.numerics(torch.device("cpu")), settings)
    trunk = Trunk(source, Roles(), numerics)
    stored = checkpoint.state.tensors["weights"]
    load_weights_into(unstored_weights(dict(trunk.network.named_parameters()), settings), stored)
    critic = {name: stored[name] for name in stored if name.startswith(CRITIC_PARTS)}
    trunk.save(target, critic, critic_from)


@torch.no_grad()
def _rebuild_reward_model(
    settings: ModelConfig, shared: Path, checkpoint: Checkpoint, target: Path
) -> None:
    source = BackboneSource(settings)
    numerics = source.as_stored(settings.numerics(default_device()), settings)
    model = RewardModel(source, numerics, trains=True)
    values, tensors = checkpoint.state
    weights = dict(model.network.named_parameters())
    load_weights_into(unstored_weights(weights, settings), tensors["weights"])
    texts = read_zero_point(shared)
    work = ClassifierPass(texts, values["plan"]["settings"]["micro_batch_tokens"])
    output = dict(model.output.named_parameters())
    centring = centred_weights(model.output, output, lambda: model.network(work)) if texts else {}
    with using(output, centring):
        model.save(target)
