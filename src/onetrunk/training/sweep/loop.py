"""The loop over a sweep's trials."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from onetrunk.config.importers.trlx.sweep import own_key
from onetrunk.config.schema import Config
from onetrunk.core.errors import TrainingError, UsageError, suggest
from onetrunk.core.files import REPORT, writing
from onetrunk.core.versions import require_extra
from onetrunk.engine.ranks.environment import require_one_process
from onetrunk.monitoring.redact import without_logins
from onetrunk.monitoring.report.numbers import figure
from onetrunk.monitoring.terminal import one_line, plain_console, print_line
from onetrunk.training.sweep import work
from onetrunk.training.sweep.configs import Configs
from onetrunk.training.sweep.folder import Record, Trial, choose_folder, claiming, describe_space
from onetrunk.training.sweep.goal import Goal, read_figures
from onetrunk.training.sweep.process import run_in_process
from onetrunk.training.sweep.results import BEST, explain_no_score, rank, write_results
from onetrunk.training.sweep.search import Outcome, propose
from onetrunk.training.sweep.space import Point, Space, format_values
from onetrunk.training.sweep.space_file import read_space

logger = logging.getLogger(__name__)

# Keys that change what a figure measures, and not only how well a model does by it.
_DEFINING = {
    "reward": ("rewards",),
    "loss": ("method",),
    "teacher_kl": ("method.teacher", "generation.temperature"),
}


def run_sweep(
    config: str,
    space_file: Path,
    changes: Sequence[str],
    folder: Path | None,
    resume: bool,
    retry_failed: bool,
) -> None:
    require_one_process("sweep")
    space = read_space(space_file)
    if space.search == "optuna":
        require_extra(f"{space_file}: a search by Optuna", "optuna")
    configs = Configs(config, changes, space)
    probe, notes = configs.check()
    for note in (*space.notes, *notes):
        logger.warning(note)
    folder = choose_folder(folder, resume)
    with claiming(folder, resume) as earlier:
        record, goal = _inspect(space, configs, probe, folder, earlier)
        _warn_of_changing_goal(space, goal, configs.build(space.values_at(probe)).config)
        for trial in record.trials:
            if retry_failed and trial.status == "failed":
                trial.status, trial.error = "begun", ""
        try:
            Sweep(space, configs, folder, record, goal).run()
        except (SystemExit, KeyboardInterrupt):
            logger.warning("Stopped. The same command with --resume goes on from here.")
            raise


def _inspect(
    space: Space, configs: Configs, probe: Point, folder: Path, earlier: Record | None
) -> tuple[Record, Goal]:
    """Check all that can be known before a trial, and that a resumed sweep is still the same."""
    now = describe_space(space)
    then = earlier.space if earlier else now
    differences = [f"{space.file}: {key}" for key in then | now if then.get(key) != now.get(key)]
    if not differences:
        sections = configs.build(space.values_at(earlier.probe if earlier else probe)).sections
        before = earlier.experiment if earlier else None
        task = partial(work.inspect, sections, space.metric, space.is_highest, before)
        goal, experiment, differences = run_in_process(task)
    if differences:
        listed = "".join(f"\n  {line}" for line in differences)
        raise UsageError(
            f"Cannot resume {folder}, since the sweep has changed:{listed}\n"
            "Undo this, or start a new sweep in another --dir."
        )
    return earlier or Record(now, probe, experiment), goal


def _warn_of_changing_goal(space: Space, goal: Goal, config: Config) -> None:
    defining = ("evaluation", *_DEFINING.get(goal.metric.rpartition("/")[2], ()))
    decoding = {*dict(config.evaluation.generation)}
    if not config.evaluation_generation.temperature:
        decoding |= {"temperature", "top_k", "top_p"}
    for given in space.parameters:
        key = own_key(given)
        section, _, name = key.partition(".")
        if any(f"{key}.".startswith(f"{own}.") for own in defining) and key != "method.batch_size":
            logger.warning(
                f"{given} may change what {goal.metric} measures, and then the trials cannot be "
                "compared by it. Consider another metric."
            )
        elif section == "generation" and name not in decoding:
            logger.warning(
                f"{given} also changes how each trial is evaluated. To compare the trials' models "
                f"alone, set evaluation.{key}."
            )


class Sweep:
    def __init__(
        self, space: Space, configs: Configs, folder: Path, record: Record, goal: Goal
    ) -> None:
        self._space = space
        self._configs = configs
        self._folder = folder
        self._record = record
        self._trials = record.trials
        self._goal = goal
        self._say = partial(print_line, plain_console())

    def run(self) -> None:
        goal, direction = self._goal, "highest" if self._goal.is_highest else "lowest"
        count = f"{self._space.trials} trial{'s' * (self._space.trials > 1)}"
        self._say(f"{count} for the {direction} {goal.metric}, in {self._folder}")
        if ended := sum(trial.status != "begun" for trial in self._trials):
            self._say(f"{ended} of them have ended already.")
        self._require_metric()
        while trial := self._next_trial():
            self._record.write(self._folder)
            self._run_trial(trial)
            self._record.write(self._folder)
            self._require_metric()
            self._write_results()
        self._write_results()  # a resume may have changed the metric
        self._conclude()

    def _next_trial(self) -> Trial | None:
        if begun := next((trial for trial in self._trials if trial.status == "begun"), None):
            return begun
        outcomes = [Outcome(trial.point, self._goal.gain(trial.figures)) for trial in self._trials]
        if (point := propose(self._space, outcomes)) is None:
            return None
        name = f"trial-{len(self._trials) + 1:03}"
        self._trials.append(Trial(name, point, self._space.values_at(point)))
        return self._trials[-1]

    def _run_trial(self, trial: Trial) -> None:
        run, path = (self._folder / trial.name).absolute(), self._folder / f"{trial.name}.log"
        self._say(f"\n{trial.name}  {format_values(trial.values)}", "bold")
        with writing(path):
            log = path.open("ab", buffering=0)
        with log:
            try:
                sections = self._configs.build(trial.values).sections
                self._say(f"  its output is in {path}", "dim")
                run_in_process(partial(work.train, sections, run), log)
                trial.status, trial.figures = "finished", read_figures(run)
            except (UsageError, TrainingError) as error:
                message = without_logins(str(error))
                trial.status, trial.error = "failed", one_line(message)
                with writing(path):
                    log.write(f"error: {message}\n".encode(errors="backslashreplace"))
        self._say(f"  {self._describe(trial)}")

    def _describe(self, trial: Trial) -> str:
        if (score := self._goal.score(trial.figures)) is None:
            return explain_no_score(trial, self._goal)
        return f"{self._goal.find(trial.figures)} {figure(score)}"

    def _require_metric(self) -> None:
        """Stop at a name that could not be checked before, such as a key of a function's dict."""
        finished = [trial.figures for trial in self._trials if trial.status == "finished"]
        if finished and not any(map(self._goal.find, finished)):
            raise UsageError(
                f"metric: no trial has logged {self._goal.metric!r}. "
                f"{suggest(self._goal.metric, finished[0])} Change it in {self._space.file}, and "
                "go on with --resume."
            )

    def _write_results(self) -> None:
        if ranked := rank(self._trials, self._goal):
            sections = self._configs.build(ranked[0].values).sections
            write_results(self._folder, self._record, self._goal, sections)

    def _conclude(self) -> None:
        trials, folder = self._trials, self._folder
        if len(trials) < self._space.trials:
            self._say(f"\nThe space has only {len(trials)} different trials.")
        again = "Once the cause is mended, --retry-failed runs failed trials again."
        if not (ranked := rank(trials, self._goal)):
            raise TrainingError(f"No trial has a score. Their logs are in {folder}. {again}")
        if failed := sum(trial.status == "failed" for trial in trials):
            self._say(f"\n{failed} of {len(trials)} trials failed. {again}")
        best = ranked[0]
        self._say(f"\nThe best is {best.name}, with {self._describe(best)}", "bold")
        self._say(f"  {format_values(best.values)}")
        self._say(f"Its model is in {folder / best.name}, and its config in {folder / BEST}")
        self._say(f"The report is {folder / REPORT}")
