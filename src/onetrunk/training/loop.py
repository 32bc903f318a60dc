"""The training loop."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onetrunk.config.load import ConfigLike
from onetrunk.config.runs import config_to_train
from onetrunk.config.schema import Config
from onetrunk.core.errors import refusing_early_success
from onetrunk.core.files import fixing_cache_folder
from onetrunk.core.types import Metrics
from onetrunk.core.user_modules import claim_modules
from onetrunk.engine import ranks
from onetrunk.engine.ranks.join import ending_lone_group, launched_count
from onetrunk.engine.ranks.launch import launch
from onetrunk.training.guest import handing_back, restoring_generators, with_stand_in
from onetrunk.training.session import open_session
from onetrunk.training.setup import join_run
from onetrunk.training.trainer import close_trainers_in_folder


@dataclass(frozen=True)
class Run:
    dir: Path
    metrics: list[Metrics]  # the lines of metrics.jsonl


def train(config: ConfigLike, *, resume: bool = False, overwrite: bool = False) -> Run:
    """Train as a Config, a dict, a YAML file or the name of a recipe says.

    `resume` goes on from the run folder's newest checkpoint, and `overwrite` replaces its run.
    With `distributed.processes` and no launcher, the training runs in new processes.
    """
    modules = claim_modules()
    with refusing_early_success(), fixing_cache_folder(), modules.importable():
        checked = config_to_train(config, in_place=resume or overwrite)
        modules.add_folder_of(checked.method.name)
        if resume or overwrite:
            close_trainers_in_folder(checked)
        distributed, work = checked.distributed, partial(_train, checked, resume, overwrite)
        if distributed.processes > 1 and launched_count() is None:
            return launch(distributed.processes, distributed.timeout, work)
        join_run(distributed)
        with restoring_generators(), ending_lone_group():
            return work()


@ranks.supervised()
def _train(given: Config, resume: bool, overwrite: bool) -> Run:
    config = with_stand_in(given)
    with (
        open_session(config, resume, overwrite) as session,
        handing_back(given, config.model.name, session.training.runner),
    ):
        training = session.training
        while session.start_step():
            batch = training.sample()
            scored = training.score(batch)
            session.record(training.update(batch, scored))
            evaluation = training.evaluate() if session.is_evaluation_due else None
            session.save(evaluation)
    folder = session.folder
    return Run(folder.as_given(folder.path), ranks.on_rank_zero(folder.metrics.records))
