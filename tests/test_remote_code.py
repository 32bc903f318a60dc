"""A model's own code runs only on request."""

import json
import shutil
from pathlib import Path

import pytest

import onetrunk
from jobs import changed, job
from onetrunk import UsageError, cli

_CODE = """
from pathlib import Path
from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel

Path({witness!r}).touch()

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnForCausalLM(GPT2LMHeadModel):
    config_class = OwnConfig

class OwnForSequenceClassification(GPT2ForSequenceClassification):
    config_class = OwnConfig
"""


@pytest.fixture
def with_own_code(monkeypatch, tmp_path):
    monkeypatch.setattr("builtins.input", lambda _: "y")  # transformers would ask
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )

    def make(folder, kind):
        """Each has a type of its own, since transformers remembers those that it has run."""
        name, copy = f"own_{tmp_path.name.lower()}", Path(shutil.copytree(folder, tmp_path.name))
        code = _CODE.format(witness=str(tmp_path / "ran")).replace('"own"', repr(name))
        (copy / "own.py").write_text(code)
        classes = {"AutoConfig": "own.OwnConfig", f"AutoModel{kind}": f"own.Own{kind}"}
        config = json.loads((copy / "config.json").read_text())
        (copy / "config.json").write_text(
            json.dumps(config | {"model_type": name, "auto_map": classes})
        )
        return str(copy)

    return make


def test_policy(saved_model, with_own_code, capsys):
    config = job("sft", with_own_code(saved_model("gpt2"), "ForCausalLM"), "lora")
    with pytest.raises(UsageError, match=r"--model\.load_kwargs\.trust_remote_code true"):
        onetrunk.train(config)
    with pytest.raises(UsageError, match="true or false"):
        onetrunk.train(changed(config, model={"load_kwargs": {"trust_remote_code": "false"}}))
    assert not Path("ran").exists()
    trust = {"load_kwargs": {"trust_remote_code": True}}
    onetrunk.train(changed(config, model=trust))
    assert Path("ran").exists()
    # A run folder may be someone else's, so its config does not count as a request.
    for command in (["export", "run", "out", "--checkpoint=last"], ["generate", "run", "a"]):
        with pytest.raises(SystemExit):
            cli.main(command)
        assert "trust_remote_code" in capsys.readouterr().err
        cli.main([*command, "--model.load_kwargs.trust_remote_code", "true"])


@pytest.mark.full
def test_reward(saved_model, with_own_code):
    judge = onetrunk.train(job("reward", saved_model("gpt2"), run={"dir": "judge", "steps": 1}))
    reward = {"model": with_own_code(judge.dir / "model", "ForSequenceClassification")}
    config = job("ppo", saved_model("gpt2"), rewards=[reward], run={"steps": 1})
    with pytest.raises(UsageError, match=r"--rewards\.0\.trust_remote_code true"):
        onetrunk.train(changed(config, model={"load_kwargs": {"trust_remote_code": True}}))
    assert not Path("ran").exists()
    onetrunk.train(changed(config, rewards=[reward | {"trust_remote_code": True}]))
    assert Path("ran").exists()


@pytest.mark.parametrize("key", ["rewards", "evaluation.metrics"])
def test_bertscore_offers_no_key_that_it_lacks(key, saved_model, with_own_code):
    encoder = with_own_code(saved_model("gpt2"), "ForCausalLM")
    entries = [{"metric": "bertscore", "model": encoder, "layer": 1}]
    sections = {"rewards": entries} if key == "rewards" else {"evaluation": {"metrics": entries}}
    with pytest.raises(UsageError, match=rf"{key}\.0\.model: .* that transformers knows\.$"):
        onetrunk.train(job("sft", saved_model("gpt2"), **sections))
    assert not Path("ran").exists()
