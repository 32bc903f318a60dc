"""Secrets in `args`, code from another file, and run folders from elsewhere."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import onetrunk
from jobs import changed, job, snapshot
from onetrunk import UsageError, cli
from onetrunk.config.load import load_config
from onetrunk.config.save import refuse_secrets, write_config
from onetrunk.training.run_folder.experiment import Experiment

CODE = """
from pathlib import Path
Path("ran").touch()

def score(completions, api_key=None):
    Path("got").write_text(str(api_key))
    return [len(text) for text in completions]
"""


def judged(base, file="own.py", **args):
    config = job("ppo", base, rewards=[{"function": f"{file}:score", "args": args}])
    return changed(config, data={"eval": None, "held_out": 0}, run={"steps": 1, "eval_every": None})


@pytest.mark.parametrize(
    "args",
    [
        {"api_key": "MADEUP"},
        {"key": "MADEUP2"},
        {"token": "550e8400-e29b-41d4-a716-446655440000"},
        {"token": "my-secret-token"},
        {"api_keys": ["MADEUP"]},
        {"judge": "https://judge.invalid/v1?key=MADEUP"},
        {"db": "postgresql://me:MADEUP@db.invalid/x"},
        {"headers": {"X-Api-Key": "MADEUP"}},
        {"client": {"options": [{"clientSecret": "MADEUP"}]}},
        {"other": "sk-MADEUP0123456789abcdef"},
    ],
    ids=str,
)
def test_a_literal_secret_is_refused_and_not_shown(args):
    with pytest.raises(UsageError, match=r"rewards\.0\.args\..*\{env: [A-Z_]+\}") as caught:
        refuse_secrets(load_config(judged("a/b", **args)))
    assert "MADEUP" not in str(caught.value)
    with pytest.raises(UsageError) as caught:
        load_config(job("ppo", "a/b", rewards=[args]))
    assert "MADEUP" not in str(caught.value)


def test_names_of_columns_and_tokens_are_no_secrets():
    args = {"key": "gold_answer_2", "metric_key": "rouge1", "eos_token": "</s>", "token": "END"}
    args |= {"max_api_tokens": 4096, "credentials": "gcp.json", "url": "http://a:80/b@c?n=1"}
    args |= {"answer_key": "ground-truth", "score_key": "eval/rougeL", "start_token": "Answer:"}
    args |= {"split_token": "-----", "judge": "/models/hf_Llama-3.1-8B-Instruct"}
    refuse_secrets(load_config(judged("a/b", **args, api_key={"env": "JUDGE_KEY"})))


def test_a_variable_reaches_the_function_alone_and_can_be_rotated(saved_model, monkeypatch):
    Path("own.py").write_text(CODE)
    config = judged(saved_model("gpt2"), api_key={"env": "JUDGE_KEY"})
    with pytest.raises(UsageError, match=r"args\.api_key: .* JUDGE_KEY is not set"):
        onetrunk.train(config)
    monkeypatch.setenv("JUDGE_KEY", "MADEUP1")
    onetrunk.train(config)
    monkeypatch.setenv("JUDGE_KEY", "MADEUP2")
    cli.main(["train", shutil.move("run", "moved"), "--resume", "--run.steps", "2"])
    assert Path("got").read_text() == "MADEUP2"
    assert not any(b"MADEUP" in content for content in snapshot("moved").values())


def test_a_stored_secret_may_change_and_no_new_one_is_written(saved_model, monkeypatch):
    def config(key, scale=1):
        return load_config(judged(saved_model("gpt2"), api_key=key, scale=scale))

    monkeypatch.setenv("JUDGE_KEY", "MADEUP3")
    record = Experiment(config("MADEUP1"), {}).record()
    assert "MADEUP" not in json.dumps(record)
    record["settings"]["rewards"]["0"]["args"]["api_key"] = "MADEUP1"  # as the first release did
    for key in ("MADEUP1", "MADEUP2", {"env": "JUDGE_KEY"}):
        assert Experiment(config(key), {}).differences(record) == []
        assert Experiment(config(key, 2), {}).differences(record) == [
            "rewards.0.args.scale: was 1, and is now 2"
        ]
    Path("config.yaml").write_text("rewards: [{args: {api_key: MADEUP1}}]")
    for key, written in (("MADEUP1", "MADEUP1"), ("MADEUP2", {"env": "API_KEY"})):
        write_config(config(key), Path.cwd())
        assert load_config("config.yaml").rewards[0].args["api_key"] == written


def test_a_reward_may_be_mended_or_moved_but_not_exchanged(saved_model):
    def experiment(file):
        return Experiment(load_config(judged(saved_model("gpt2"), file)), {})

    Path("a").mkdir()
    Path("a/own.py").write_text(CODE)
    record = experiment("a/own.py").record(Path("a/run"))
    shutil.copy("a/own.py", "moved.py")
    Path("a/own.py").write_text(f"{CODE}# mended")
    shutil.copytree("a", "b")
    for file, run in (("a/own.py", "run"), ("moved.py", "a/run"), ("b/own.py", "b/run")):
        assert experiment(file).differences(record, Path(run)) == []
    assert experiment("b/own.py").differences(record, Path("a/run")) == [
        f"rewards.0.function: came from {Path.cwd()}/a/own.py, and now from {Path.cwd()}/b/own.py"
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {"rewards": ["own.py:score"]},
        {"rewards": [{"url": "http://127.0.0.1:8000/"}]},
        {"rewards": [{"model": "a/b", "trust_remote_code": True}]},
        {"evaluation": {"metrics": [{"function": "own:score"}]}},
        {"data": {"prepare": "own.py:score"}},
        {"data": {"train": "own.py:score"}},
        {"callbacks": ["own.py:Hook"]},
        {"trackers": [{"name": "mlflow", "uri": "http://127.0.0.1:5000"}]},
        {"model": {"load_kwargs": {"trust_remote_code": True}}},
        {"method": {"name": "own.py:Config"}},
    ],
    ids=str,
)
def test_the_config_of_anothers_run_does_nothing_until_it_is_trusted(changes):
    Path("own.py").write_text(CODE)
    Path("run.json").write_text('{"format_version": 1}')
    config = changed(job("ppo", "a/b", rewards=["length"]), **changes)
    Path("config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(UsageError, match="onetrunk trust"):
        load_config("config.yaml")
    assert not Path("ran").exists()
    cli.main(["trust", "."])
    if "method" not in changes:  # which that file does not have
        load_config("config.yaml")


def test_eval_runs_anothers_reward_only_once_trusted(saved_model, monkeypatch, capsys):
    Path("own.py").write_text(CODE)
    onetrunk.train(judged(saved_model("gpt2")))
    Path("ran").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another account").absolute()))
    command = ["eval", "run", "--data", "run/data/train.jsonl"]
    with pytest.raises(SystemExit, match="2"):
        cli.main(command)
    assert "own.py:score" in capsys.readouterr().err
    cli.main([*command, "--rewards", "[]"])
    assert not Path("ran").exists()
    cli.main(["trust", "run"])
    cli.main(command)
    assert Path("ran").exists()
