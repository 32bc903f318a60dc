"""Setting up a run: joining the processes, loading the training and claiming its folder."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from onetrunk.config.importers.launchers.reconcile import reconcile_launcher
from onetrunk.config.save import refuse_secrets
from onetrunk.config.schema import Config
from onetrunk.core.errors import UsageError
from onetrunk.engine import ranks
from onetrunk.engine.checkpoint import Checkpoint, find_on_rank_zero
from onetrunk.engine.config import DistributedConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.hardware import default_device, device_named
from onetrunk.engine.memory.verdict import PlanReport
from onetrunk.engine.ranks.environment import ALONE, Placement, count_srun_tasks
from onetrunk.engine.ranks.join import find_placement, join
from onetrunk.methods.dpo import DPOConfig
from onetrunk.methods.ilql import ILQLConfig
from onetrunk.methods.kto import KTOConfig
from onetrunk.methods.online import OnlineConfig
from onetrunk.methods.reward import RewardModellingConfig
from onetrunk.methods.sft import SFTConfig
from onetrunk.sampling.vllm.server import check_server
from onetrunk.scoring.rewards.url import check_servers
from onetrunk.training.base import Training
from onetrunk.training.offline import (
    LabelTraining,
    PreferenceTraining,
    QTraining,
    RewardTraining,
    SupervisedTraining,
)
from onetrunk.training.online import OnlineTraining
from onetrunk.training.planning import plan_memory
from onetrunk.training.run_folder.checkpointer import Checkpointer
from onetrunk.training.run_folder.experiment import Experiment
from onetrunk.training.run_folder.folder import (
    REPLACED,
    RunFolder,
    latest_run,
    require_no_strangers,
    require_unused,
)
from onetrunk.training.run_folder.inputs import (
    require_inputs_elsewhere,
    require_newest_inputs,
    warn_of_unfinished_inputs,
)
from onetrunk.training.run_folder.rebuild import as_in_checkpoint
from onetrunk.training.run_folder.replacing import move_old_run, settle_old_run
from onetrunk.training.run_folder.resuming import (
    earlier_plan,
    find_checkpoint,
    require_same_experiment,
    tell_of_new_length,
)
from onetrunk.training.text_format import carry_over

logger = logging.getLogger(__name__)


def build_training(config: Config, device: torch.device) -> Training:
    """Build and check the method's training, without loading weights."""
    match config.method:
        case SFTConfig():
            return SupervisedTraining(config, device)
        case RewardModellingConfig() as method:
            return RewardTraining(config, method, device)
        case DPOConfig():
            return PreferenceTraining(config, device)
        case KTOConfig():
            return LabelTraining(config, device)
        case ILQLConfig() as method:
            return QTraining(config, method, device)
        case method:
            assert isinstance(method, OnlineConfig)
            return OnlineTraining(config, method, device)


def plan_training(config: Config, device: str | None, processes: int | None = None) -> PlanReport:
    processes = processes or config.distributed.processes
    config, setup = reconcile_launcher(config, processes)
    training = build_training(config, device_named(device, default_device()))
    return plan_memory(training, setup, processes, imagined=True)


def join_run(config: DistributedConfig) -> None:
    """Join the other processes, if a launcher has started any."""
    placement = find_placement()
    _require_count(config.processes, placement)
    _warn_of_unused_resources(placement)
    join(config.timeout)


def _require_count(processes: int, placement: Placement | None) -> None:
    if processes == 1 or (placement and processes == placement.count):
        return
    if placement is None:
        raise UsageError(
            "distributed.processes: a Trainer cannot start processes, since your loop has to "
            f"run in each. Start your script with: torchrun --nproc-per-node {processes}"
        )
    other_way = f", or start one task for each process: srun --ntasks {processes}"
    raise UsageError(
        f"distributed.processes is {processes}, but {placement.launcher} has started "
        f"{placement.count}. Set --distributed.processes {placement.count}"
        f"{other_way if placement.launcher == 'srun' else '.'}"
    )


def _warn_of_unused_resources(placement: Placement | None) -> None:
    gpus = torch.cuda.device_count()
    if placement is None:
        if gpus > 1:
            logger.warning(
                f"Using one of {gpus} GPUs. For all, set --distributed.processes {gpus}."
            )
    elif placement.rank == 0:
        if placement.launcher == "srun" and placement.local_count == 1 and gpus > 1:
            logger.warning(
                f"Using one of this node's {gpus} GPUs. For all, use srun --ntasks-per-node {gpus}."
            )
        nodes = os.environ.get("GROUP_WORLD_SIZE")  # torchrun's --nnodes
        if nodes == "1" and (tasks := count_srun_tasks()) > 1:
            logger.warning(
                f"srun has started {tasks} tasks, and this one's torchrun trains without the "
                "others. For one run, leave torchrun out: srun onetrunk train job.yaml"
            )


def open_run(
    config: Config, resume: bool = False, overwrite: bool = False, start: Path | None = None
) -> Checkpointer:
    """Claim the run folder and load the training. The folder changes only once that succeeds.

    `start` is the working directory in which the run began, if that is not the present one.
    """
    if resume and overwrite:
        raise UsageError("--resume continues a run and --overwrite replaces it. Choose one.")
    if overwrite and config.run.dir is None:
        raise UsageError("--overwrite needs the folder to replace. Name it with --run.dir.")
    start = start or Path.cwd()
    path = config.run.dir or (latest_run(config.method.label, start) if resume else None)
    with _claim_folder(path, config, start) as folder:
        require_free = require_no_strangers if resume or overwrite else require_unused
        ranks.on_rank_zero(partial(require_free, folder.path))
        checkpoint = find_on_rank_zero(partial(find_checkpoint, folder)) if resume else None
        if checkpoint is None:
            ranks.on_rank_zero(partial(require_inputs_elsewhere, config, folder))
        training, experiment = load_training(config, checkpoint)
        try:
            if checkpoint is None:
                ranks.on_rank_zero(partial(move_old_run, folder.path))
            return _attach_folder(training, experiment, folder, checkpoint)
        except BaseException:
            training.close()
            raise


def load_training(
    config: Config, checkpoint: Checkpoint | None = None
) -> tuple[Training, Experiment | None]:
    """Plan memory, check the servers and load the weights.

    Only the first process gets the experiment, and only if the run has checkpoints.
    """
    _require_same_numbers(config)
    if checkpoint:
        config = config.model_copy(update={"model": as_in_checkpoint(config.model, checkpoint)})
    else:
        refuse_secrets(config)
        ranks.on_rank_zero(partial(require_newest_inputs, config))
    config, setup = reconcile_launcher(config, ranks.world.count)
    if checkpoint and (record := checkpoint.state.values["experiment"]):
        config = carry_over(config, record["settings"])
    training = build_training(config, default_device())
    config = training.config  # with its text format settled
    warn_of_unfinished_inputs(config)
    earlier = earlier_plan(training, checkpoint.state.values["plan"]) if checkpoint else None
    # Before any weights are downloaded.
    forecast = plan_memory(training, setup, ranks.world.count, earlier=earlier).required()
    forecast = replace(forecast, plan=ranks.all_gather(forecast.plan)[0])
    ranks.on_rank_zero(partial(_check_servers, training))
    experiments: list[Experiment] = []

    def identify() -> None:
        experiments.append(Experiment(config.resolved(training.device), training.data))
        if checkpoint:
            require_same_experiment(training, experiments[0], checkpoint)

    if config.run.keep_checkpoints or checkpoint:
        ranks.on_rank_zero(identify)
    if checkpoint and forecast.plan != earlier:
        logger.warning("The work is split in a new way, which changes results only by rounding.")
    training.load(Budget(forecast))
    return training, next(iter(experiments), None)


def _require_same_numbers(config: Config) -> None:
    """Refuse ranks whose numeric settings differ, such as the tasks of a sweep."""
    own = {
        f"{section}.{key}": value
        for section in ("method", "optimizer", "generation", "run")
        for key, value in getattr(config, section)
        if isinstance(value, int | float)
    }
    first, *others = ranks.all_gather(own)
    for rank, numbers in enumerate(others, 1):
        if differences := first.items() ^ numbers.items():
            key, _ = min(differences)
            raise UsageError(
                f"{key} is {first.get(key)} in process 0 and {numbers.get(key)} in process {rank}, "
                f"but they train one model. If each is a run of its own, set {ALONE}."
            )


def _check_servers(training: Training) -> None:
    method = training.config.method
    teaches = isinstance(method, OnlineConfig) and method.learns_from_rewards  # or they evaluate
    scored = [rows for key, rows in training.data.items() if teaches or key == "data.eval"]
    check_server(training.config.sampler)
    check_servers(training.config.rewards, scored)
    if held_out := training.data.get("data.eval"):
        check_servers(training.config.evaluation.metrics, [held_out], "evaluation.metrics")


def open_new_folder(training: Training, experiment: Experiment | None) -> Checkpointer:
    """Give a loaded training its run folder, keeping any logs that the user has put there."""
    with _claim_folder(training.config.run.dir, training.config, training.start_dir) as folder:
        ranks.on_rank_zero(partial(require_unused, folder.path, logs_may_stay=True))
        return _attach_folder(training, experiment, folder, None)


@contextmanager
def _claim_folder(path: Path | None, config: Config, start: Path) -> Iterator[RunFolder]:
    folder = ranks.on_rank_zero(partial(RunFolder.claim, path, config.method.label, start))
    try:
        ranks.on_rank_zero(partial(settle_old_run, folder.path))  # if a kill came between
        yield folder
    except BaseException:
        release_folder(folder)
        raise


def release_folder(folder: RunFolder) -> None:
    """Unlock a folder, and put back the run that it held if the new one has saved nothing."""
    try:
        if folder.is_claimed and (folder.path / REPLACED).exists():
            settle_old_run(folder.path)
    finally:
        folder.release()


def _attach_folder(
    training: Training,
    experiment: Experiment | None,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
) -> Checkpointer:
    checkpointer = Checkpointer(training, experiment, folder)
    if checkpoint is not None:
        checkpointer.restore(checkpoint)
        tell_of_new_length(training, checkpoint.state.values["steps"])
    ranks.on_rank_zero(partial(folder.describe, training.config.resolved(training.device)))
    ranks.on_rank_zero(checkpointer.warn_of_little_disk)
    return checkpointer
