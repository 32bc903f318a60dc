"""The command line."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from onetrunk.cli import main

REWARDS = """
def length(completions): return [len(text) for text in completions]
def nan(completions): return [float("nan")] * len(completions)
def too_few(completions): return [0.0]
"""


@pytest.fixture(autouse=True)
def _job(make_config, _in_a_scratch_folder):
    Path("rewards.py").write_text(REWARDS)
    Path("job.yaml").write_text(
        yaml.safe_dump(make_config(rewards=[{"function": "rewards.py:length"}]))
    )


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.mark.full
def test_train_with_overrides_as_a_module(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # tiny tensors are slower on more
    flags = ["--run.steps", "2", "--rewards.0.weight", "-1", "--run.dir=out"]
    ran = python("-m", "onetrunk", "train", "job.yaml", *flags)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert "step 2/2  reward -" in ran.stdout
    assert Path("out/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train job.yaml --method.epochs 2", "method.epochs: unknown key"),
        ("train absent.yaml", "no file or recipe 'absent.yaml'"),
        ("train job.yaml --data.train absent.jsonl", "absent.jsonl: No such file"),
        ("train job.yaml --model.name ./absent", "model.name: cannot load"),
        pytest.param(
            "train job.yaml --model.name distilbert/no-such-model",
            "model.name: cannot load 'distilbert/no-such-model'",
            marks=pytest.mark.hub,
        ),
        ("train job.yaml --generation.max_new_tokens 90", "exceed the model's context of 96"),
        ("train job.yaml --generation.stop_ids [999]", "generation.stop_ids"),
        ("train job.yaml --model.top_layers 4", "more than the model's 3"),
        ("train job.yaml --rewards.0.function rewards.py:nan", "'nan' returned NaN"),
        ("train job.yaml --rewards.0.function rewards.py:too_few", "1 scores for 6 samples"),
        ("train job.yaml --run.dir job.yaml", "run.dir: cannot write"),
        ("train", "CONFIG"),
        ("recipes sentimnet", "Did you mean 'sentiment'"),
    ],
)
def test_a_mistake_gives_status_2_and_its_cause(command, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert cause in message and "Traceback" not in message
    assert not list(Path().glob("runs/*"))


def test_recipes_are_listed_and_printed(capsys):
    main(["recipes"])
    assert "\nsentiment " in capsys.readouterr().out
    main(["recipes", "sentiment"])
    assert yaml.safe_load(capsys.readouterr().out)["method"]["name"] == "ppo"


@pytest.mark.parametrize("command", ["--help", "train --help", "sweep --help", "recipes"])
def test_help_does_not_import_torch(command):
    ran = python("-X", "importtime", "-m", "onetrunk", *command.split())
    assert ran.returncode == 0 and ran.stdout
    assert " torch\n" not in ran.stderr and " cyclopts\n" in ran.stderr


def test_report_does_not_import_torch():
    main(["train", "job.yaml", "--run.steps=1", "--run.dir=out"])
    ran = python("-X", "importtime", "-m", "onetrunk", "report", "out")
    assert ran.returncode == 0 and Path("out/report.html").is_file()
    assert " torch\n" not in ran.stderr
