"""The training loop."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onetrunk.config.load import ConfigLike
from onetrunk.config.runs import config_to_train
from onetrunk.config.schema import Config
from onetrunk.core.types import Metrics
from onetrunk.engine import ranks
from onetrunk.engine.ranks.join import launched_count
from onetrunk.engine.ranks.launch import launch
from onetrunk.training.session import open_session
from onetrunk.training.setup import join_run


@dataclass(frozen=True)
class Run:
    dir: Path
    metrics: list[Metrics]  # the lines of metrics.jsonl


def train(config: ConfigLike, *, resume: bool = False, overwrite: bool = False) -> Run:
    """Train as a Config, a dict, a YAML file or the name of a recipe says.

    `resume` goes on from the run folder's newest checkpoint, and `overwrite` replaces its run.
    With `distributed.processes` and no launcher, the training runs in new processes.
    """
    checked = config_to_train(config, in_place=resume or overwrite)
    distributed, work = checked.distributed, partial(_train, checked, resume, overwrite)
    if distributed.processes > 1 and launched_count() is None:
        return launch(distributed.processes, distributed.timeout, work)
    join_run(distributed)
    return work()


@ranks.supervised()
def _train(config: Config, resume: bool, overwrite: bool) -> Run:
    with open_session(config, resume, overwrite) as session:
        training = session.training
        while session.start_step():
            batch = training.sample()
            scored = training.score(batch)
            session.record(training.update(batch, scored))
            evaluation = training.evaluate() if session.is_evaluation_due else None
            session.save(evaluation)
    folder = session.folder
    return Run(folder.as_given(folder.path), ranks.on_rank_zero(folder.metrics.records))
