"""`onetrunk.train`, and the folder that it writes."""

import json
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.testing import assert_close

import onetrunk
import tiny
from benchmarks.soak import is_measured
from driving import step
from onetrunk import UsageError
from onetrunk.config.load import load_config
from onetrunk.config.save import write_config

MEASURED = {"seconds", "tokens_per_second", "peak_memory_bytes", "planned_memory_bytes"}
REQUIRED = {"step", "loss", "grad_norm", "reward", "kl", "entropy", "response_tokens", "truncated"}


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def results(metrics):
    return [{key: line[key] for key in line if not is_measured(key)} for line in metrics]


def saved(folder):
    return load_file(Path(folder, "model.safetensors"))


def test_the_run_folder(make_config):
    run = onetrunk.train(make_config(data={"eval": ["ab", "cd"]}, run={"eval_every": 2}))
    assert run.dir == Path("runs/ppo-1")
    metrics = lines(run.dir / "metrics.jsonl")
    assert metrics == run.metrics
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert all(REQUIRED | MEASURED | {"sampler_gap", "reward/vowels"} <= set(m) for m in metrics)
    assert ["eval/reward" in line for line in metrics] == [False, True, True]
    samples = [line for line in lines(run.dir / "samples.jsonl") if line["split"] == "eval"]
    assert [(s["step"], s["prompt"]) for s in samples] == [
        (at, prompt) for at in (0, 2, 3) for prompt in ("ab", "cd")
    ]
    assert metrics[0]["eval/initial/reward"] == (samples[0]["reward"] + samples[1]["reward"]) / 2
    assert onetrunk.train(make_config()).dir == Path("runs/ppo-2")


def test_training_the_written_config_repeats_the_run(make_config):
    first = onetrunk.train(make_config(optimizer={"lr": None}, run={"seed": 5}))
    second = onetrunk.train(first.dir / "config.yaml")
    assert second.dir != first.dir
    assert results(second.metrics) == results(first.metrics)
    assert_close(saved(second.dir / "model"), saved(first.dir / "model"), atol=0, rtol=0)


def test_a_config_that_held_a_python_object_says_what_to_set(make_config):
    run = onetrunk.train(make_config(rewards=[lambda prompts: [0] * len(prompts)]))
    with pytest.raises(UsageError, match=r"Set it with --rewards\.0\.function"):
        onetrunk.train(run.dir / "config.yaml")


def test_rows_that_json_cannot_hold_are_not_repeated_as_something_else(make_config):
    run = onetrunk.train(make_config(data={"train": [{"prompt": "a", "allowed": {1, 2}}]}))
    with pytest.raises(UsageError, match=r"Set it with --data\.train"):
        onetrunk.train(run.dir / "config.yaml")


def test_a_hand_written_loop_matches_the_built_in_one(make_config):
    # Evaluating in between must change nothing either.
    config = make_config(data={"eval": ["ab"]}, run={"eval_every": 1})
    run, trainer = onetrunk.train(config), onetrunk.Trainer(config)
    for logged in run.metrics:
        assert step(trainer).items() <= logged.items()
    assert_close(saved(trainer.save()), saved(run.dir / "model"), atol=0, rtol=0)


def test_evaluation_counts_each_row_once_whatever_the_batch(make_trainer):
    held_out = [*tiny.PROMPTS, "ab"]
    small, large = (
        make_trainer(data={"eval": held_out}, method={"rollouts": count}).evaluate()
        for count in (3, 64)
    )
    assert [sample["prompt"] for sample in small.samples] == held_out
    assert small.samples == large.samples
    assert small.metrics == pytest.approx(large.metrics, abs=1e-5)


def test_a_used_folder_is_not_overwritten(make_config):
    run = onetrunk.train(make_config(run={"dir": "mine"}))
    with pytest.raises(UsageError, match=r"run\.dir: mine already holds"):
        onetrunk.train(make_config(run={"dir": "mine"}))
    assert lines("mine/metrics.jsonl") == run.metrics


def failing_at(call):
    calls = iter(range(1, 99))
    return lambda prompts: [1 / (next(calls) - call)] + [0] * (len(prompts) - 1)


def test_a_late_failure_keeps_the_training(make_config):
    with pytest.raises(ZeroDivisionError):
        onetrunk.train(make_config(rewards=[failing_at(3)], run={"dir": "broken"}))
    whole = onetrunk.train(make_config(rewards=[failing_at(3)], run={"steps": 2}))
    assert_close(saved("broken/model"), saved(whole.dir / "model"), atol=0, rtol=0)


def test_a_failure_at_the_start_leaves_the_folder_as_it_was(make_config):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    with pytest.raises(ZeroDivisionError):
        onetrunk.train(make_config(rewards=[failing_at(1)], run={"dir": "mine"}))
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]


def test_a_pipe_gets_plain_lines_and_a_terminal_a_bar(make_config, capsys, monkeypatch):
    config = make_config(data={"eval": ["[bold]a\x1b[31m"]})
    onetrunk.train(config)
    piped = capsys.readouterr().out
    steps = [line for line in piped.splitlines() if line.startswith("step ")]
    assert len(steps) == 3 and "\x1b" not in piped and "[bold]a" in piped
    assert all(word in steps[0] for word in ("reward", "kl", "tokens/s", "GiB", "left"))
    assert "before" in piped and "after" in piped

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    onetrunk.train(config)
    shown = capsys.readouterr().out
    assert "\x1b[2K" in shown and "step 3/3" in shown


@given(st.text(max_size=8) | st.sampled_from(["1e-5", "007", "no", "null", "a:\xa0", " a", "1:30"]))
@example("1e-5")
@example("answer:\xa0")
def test_any_text_comes_back_from_the_written_config(text):
    model = {"name": "a/b", "load_kwargs": {"own": text}}
    sections = {"model": model, "data": {"train": "a/b"}, "method": {"name": "sft"}}
    config = load_config(sections | {"generation": {"stop": [f"{text}.", f".{text}"]}})
    write_config(config, Path.cwd())
    assert load_config("config.yaml") == config
