"""Callbacks, and what else follows a run: the times of its phases and its report."""

from pathlib import Path

import pytest

import jobs
import onetrunk
import tiny
import together
from benchmarks.soak import differences
from onetrunk import UsageError
from onetrunk.config.load import load_config
from onetrunk.training import base, session


class Diary(onetrunk.Callback):
    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def on_start(self, run):
        self.events.append(("start", run.step))

    def on_evaluation(self, run, evaluation):
        assert "eval/reward" in evaluation.metrics
        self.events.append(("evaluation", run.step))

    def on_step(self, run, metrics):
        assert jobs.lines(run.dir / "metrics.jsonl")[-1] == metrics
        self.events.append(("step", run.step))
        if run.step == self.stop_at:
            run.stop()

    def on_save(self, run, folder):
        assert list(folder.glob("*.json"))
        self.events.append((folder.name, run.step))

    def on_end(self, run):
        self.events.append(("end", run.step))


def test_events_come_in_order(make_config):
    config = make_config(data={"eval": tiny.PROMPTS}, run={"steps": 2, "save_every": 1})
    onetrunk.train(config | {"callbacks": [diary := Diary()]})
    assert diary.events == [
        *[("start", 0), ("evaluation", 0), ("step-000001", 1), ("step", 1), ("step-000002", 2)],
        *[("best", 2), ("evaluation", 2), ("step", 2), ("model", 2), ("end", 2)],
    ]


def test_a_stopped_run_is_saved_and_resumes_as_if_unbroken(make_config):
    whole = onetrunk.train(make_config(run={"dir": "whole", "keep_checkpoints": 1}))
    config = make_config(run={"dir": "parts", "keep_checkpoints": 1})
    assert len(onetrunk.train(config | {"callbacks": [Diary(stop_at=1)]}).metrics) == 1
    assert Path("parts/model/config.json").is_file()
    parts = onetrunk.train(config | {"callbacks": [diary := Diary()]}, resume=True)
    assert diary.events[:2] == [("start", 1), ("step", 2)]
    assert differences(whole.dir, parts.dir) == []


def test_a_run_that_is_stopped_at_its_start_is_kept(make_config):
    class AtOnce(onetrunk.Callback):
        def on_start(self, run):
            run.stop()

    config = make_config(run={"dir": "run", "steps": 1})
    assert onetrunk.train(config | {"callbacks": [AtOnce]}).metrics == []
    assert Path("run/model/config.json").is_file()
    assert len(onetrunk.train(config, resume=True).metrics) == 1


def test_a_failing_callback_loses_no_step(make_config):
    class Failing(onetrunk.Callback):
        def on_step(self, run, metrics):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        onetrunk.train(make_config() | {"callbacks": [Failing]})
    assert Path("runs/ppo-1/checkpoints/step-000001").is_dir()
    assert Path("runs/ppo-1/report.html").is_file()


STOPPER = """
import os
import onetrunk
from onetrunk.extend import PPOConfig

class Stop(onetrunk.Callback):
    def __init__(self, at):
        self.at = at
    def on_step(self, run, metrics):
        with open("calls", "a") as file:
            file.write(os.environ["RANK"])
        if run.step == self.at:
            run.stop()

class Misspelt(onetrunk.Callback):
    def on_steps(self, run, metrics): ...

class MineConfig(PPOConfig): ...
"""


@pytest.mark.full
def test_on_two_processes_only_the_first_calls_and_both_stop(make_config):
    """The method and the callback are a file's, which the new processes have not imported."""
    Path("own.py").write_text(STOPPER)
    config = make_config(method={"name": "own.py:MineConfig"}, rewards=["rougeL"])
    config["data"]["train"] = tiny.DEMONSTRATIONS
    config["callbacks"] = [{"callback": "own.py:Stop", "args": {"at": 2}}]
    run = together.in_processes(2, onetrunk.train, load_config(config))
    assert len(run.metrics) == 2 and Path("calls").read_text() == "00"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("own.py:Misspelt", "callbacks.0: on_steps would never be called. Did you mean 'on_step'"),
        ("own.py:Stop", "callbacks.0.args: Stop is missing a required argument: 'at'"),
        ({"callback": "own.py:Stop", "args": {"ate": 1}}, "args.ate: .* Did you mean 'at'"),
        ("own.py:MineConfig", "callbacks.0.callback: it should be a subclass"),
        (print, "callbacks.0.callback: should be a onetrunk.Callback"),
        ({"callback": Diary(), "args": {"stop_at": 1}}, "already built"),
    ],
)
def test_a_wrong_callback_is_refused_before_the_model_is_sought(make_config, entry, message):
    Path("own.py").write_text(STOPPER)
    with pytest.raises(UsageError, match=message):
        onetrunk.train(make_config(model={"name": "./absent"}) | {"callbacks": [entry]})


def test_a_trainer_says_that_it_calls_none(make_config, caplog):
    onetrunk.Trainer(make_config() | {"callbacks": [Diary()]})
    assert "callbacks has no effect in a Trainer" in caplog.text


def test_the_report_is_written_while_the_run_goes_on(make_config, monkeypatch):
    monkeypatch.setattr(session, "_SECONDS_BETWEEN_REPORTS", 0)
    pages = []

    class Reading(onetrunk.Callback):
        def on_step(self, run, metrics):
            pages.append((run.dir / "report.html").read_text())

    onetrunk.train(make_config() | {"callbacks": [Reading]})
    assert len(set(pages)) == 3


def test_a_report_that_cannot_be_written_costs_a_warning(make_config, monkeypatch, caplog):
    monkeypatch.setattr(session, "_SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr(session, "write_report", lambda _: 1 / 0)
    assert len(onetrunk.train(make_config()).metrics) == 3
    assert caplog.text.count("The report could not be written") == 1


def test_an_inner_phase_is_not_counted_twice(monkeypatch):
    ticks = iter([0, 1, 4, 10, 20, 22])
    monkeypatch.setattr(base, "time", type("Time", (), {"perf_counter": ticks.__next__}))
    watch = base.Clock()
    with watch.timing("outer"), watch.timing("inner"):
        pass
    with watch.timing("inner"):
        pass
    assert watch.take() == {"seconds/inner": 5, "seconds/outer": 7}
    assert watch.take() == {}


@pytest.mark.parametrize(
    ("method", "phases"),
    [
        ("ppo", {"sampling", "rewards", "reference", "update"}),
        ("dpo", {"reference", "update"}),
        ("sft", {"update"}),
    ],
)
def test_each_line_has_the_phases_of_its_step(make_config, make_offline, method, phases):
    config = make_config() if method == "ppo" else make_offline(method)
    config["data"]["eval"] = config["data"]["train"]
    lines = onetrunk.train(config | {"run": {"steps": 2}}).metrics
    for line, wanted in zip(lines, [phases, {*phases, "evaluation"}], strict=True):
        assert {key[8:] for key in line if key.startswith("seconds/")} == wanted
        assert 0 < sum(line[f"seconds/{phase}"] for phase in phases) <= line["seconds"]
        assert line["planned_memory_bytes"] > 0
