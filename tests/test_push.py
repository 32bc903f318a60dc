"""`onetrunk export --push`, against a stand-in for the Hub."""

import json
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from safetensors.torch import load, load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import fake_hub
import onetrunk
from fake_hub import Repo
from jobs import job
from onetrunk import cli

WHOLE = {"README.md", "config.json", "generation_config.json", "model.safetensors"}
WHOLE |= {"tokenizer.json", "tokenizer_config.json"}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Set what huggingface_hub has read from its variables at import, and those too."""
    with fake_hub.serving() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", fake_hub.WRITER)
        settings = {"HF_TOKEN_PATH": str(tmp_path / "no-token"), "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
            monkeypatch.setenv(name, str(value))
        yield hub


@pytest.fixture(scope="module")
def runs(tmp_path_factory, saved_model):
    folder = tmp_path_factory.mktemp("runs")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONETRUNK_CACHE", str(folder / "cache"))
        for way in ("full", "lora"):
            onetrunk.train(job("sft", saved_model("gpt2"), way, run={"steps": 1, "dir": way}))
    return folder


@pytest.fixture(autouse=True)
def _with_runs(runs, _in_a_scratch_folder):
    shutil.copytree(runs, ".", dirs_exist_ok=True)


def export(command):
    cli.main(["export", *command.split()])


def refusal(capsys, command, status=2):
    with pytest.raises(SystemExit, match=str(status)):
        export(command)
    return capsys.readouterr().err


def assert_no_path_in(repo, tmp_path):
    assert [n for n, content in repo.files.items() if bytes(tmp_path.parent) in content] == []


def test_a_new_repository_is_private_and_gets_a_model_that_loads(hub, tmp_path, capsys):
    export("full --push mine")
    repo = hub.repos["me/mine"]
    assert (repo.private, repo.commits, set(repo.files)) == (True, 1, WHOLE)
    assert f"{hub.url}/me/mine, which is private" in capsys.readouterr().out
    assert_no_path_in(repo, tmp_path)
    Path("download").mkdir()
    for name, content in repo.files.items():
        Path("download", name).write_bytes(content)
    ours, theirs = (AutoModelForCausalLM.from_pretrained(p) for p in ("download", "full/model"))
    assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert AutoTokenizer.from_pretrained("download")("a") == AutoTokenizer.from_pretrained("mine")(
        "a"
    )


def test_visibility_is_as_asked_and_never_changed(hub, capsys, warnings):
    export("full out --push me/open --public")
    assert not hub.repos["me/open"].private and not warnings()
    export("out --push me/open")
    assert "is a public repository" in warnings()[0]
    hub.repos["me/closed"] = Repo()
    assert "is a private one" in refusal(capsys, "out --push me/closed --public")
    assert hub.repos["me/closed"] == Repo()


@pytest.mark.parametrize("has_manifest", [True, False])
def test_only_the_models_files_go_up_with_the_users_edits(hub, warnings, has_manifest):
    if not has_manifest:
        Path("full/model/onetrunk_files.json").unlink()
    for name in ("notes.txt", "wandb_config.json", ".env", "README.md"):
        Path("full/model", name).write_text("mine")
    Path("full/model/generation_config.json").write_text('{"top_k": 3}')
    hub.repos["me/mine"] = repo = Repo(files={"LICENSE": b"terms", "model.safetensors": b"old"})
    export("full out --push me/mine")
    assert set(repo.files) == WHOLE | {"LICENSE"}
    assert (repo.files["README.md"], repo.files["LICENSE"]) == (b"mine", b"terms")
    assert repo.files["generation_config.json"] == b'{"top_k": 3}'
    assert repo.files["model.safetensors"] == Path("out/model.safetensors").read_bytes()
    assert "notes.txt, wandb_config.json" in warnings()[0]


@pytest.mark.parametrize(
    ("token", "name", "cause"),
    [
        ("", "me/new", "there is no token"),
        ("unknown", "me/new", "Invalid credentials"),
        (fake_hub.READER, "me/new", "the rights to create"),
        (fake_hub.READER, "me/old", "no write access"),
        (fake_hub.WRITER, "them/old", "no write access"),
        (fake_hub.WRITER, "a/b/c", "Repo id must be"),
    ],
)
def test_a_missing_right_is_found_before_the_export(hub, monkeypatch, capsys, token, name, cause):
    hub.repos = {"me/old": Repo(), "them/old": Repo(private=False)}
    monkeypatch.setenv("HF_TOKEN", token)
    assert cause in refusal(capsys, f"full out --push {name}")
    assert not Path("out").exists() and len(hub.repos) == 2


@pytest.mark.parametrize(
    "stale", ["adapter_config.json", "model-00001-of-00002.safetensors", "chat_template.jinja"]
)
def test_the_files_of_another_model_are_neither_deleted_nor_passed_over(hub, capsys, stale):
    hub.repos["me/mine"] = repo = Repo(files={stale: b"old", "onnx/config.json": b"{}"})
    assert f"a part of this one: {stale}. Delete" in refusal(capsys, "full out --push me/mine")
    assert repo.commits == 0


def test_a_failed_upload_keeps_the_export_and_says_how_to_go_on(hub, capsys):
    hub.refuses_commits = True
    message = refusal(capsys, "full out --push me/mine", status=1)
    assert "The storage is down" in message and fake_hub.WRITER not in message
    hub.refuses_commits = False
    shutil.rmtree("full")
    export(message.partition("run: onetrunk export")[2])
    assert set(hub.repos["me/mine"].files) == WHOLE


def test_weights_that_the_repository_ignores_are_a_failure(hub, capsys):
    hub.repos["me/mine"] = Repo(ignored=("model.safetensors",))
    assert "did not take model.safetensors" in refusal(capsys, "full --push me/mine", status=1)


def test_an_adapter_goes_up_only_if_its_base_is_on_the_hub(hub, capsys, tmp_path):
    for flags in ("", "--checkpoint last"):
        assert "--merge" in refusal(capsys, f"lora out --push me/merged {flags}")
    assert not Path("out").exists() and not hub.repos
    export("lora --push me/merged --merge")
    assert set(hub.repos["me/merged"].files) == WHOLE
    assert_no_path_in(hub.repos["me/merged"], tmp_path)

    settings = json.loads((file := Path("lora/model/adapter_config.json")).read_text())
    file.write_text(json.dumps(settings | {"base_model_name_or_path": "them/base"}))
    export("lora --push me/adapter")
    assert hub.repos["me/adapter"].files["adapter_config.json"] == file.read_bytes()
    assert_no_path_in(hub.repos["me/adapter"], tmp_path)


def test_no_path_and_no_secret_goes_up(hub, capsys, tmp_path):
    settings = json.loads((file := Path("full/model/config.json")).read_text())
    file.write_text(json.dumps(settings | {"text_config": {"_name_or_path": str(tmp_path)}}))
    export("full out --push me/mine")
    assert_no_path_in(hub.repos["me/mine"], tmp_path)
    for text, cause in ((f"`{tmp_path}/a`", "a local path"), ("hf_" + "aB3" * 11, "a secret")):
        Path("out/README.md").write_text(f"# Mine\nSee {text}")
        message = refusal(capsys, "out --push me/mine")
        assert "README.md, line 2" in message and cause in message and text not in message
    assert hub.repos["me/mine"].commits == 1


@pytest.mark.full
def test_a_critic_goes_up_without_the_path_of_its_reward_model(hub, saved_model, tmp_path):
    onetrunk.train(job("reward", saved_model("gpt2"), run={"steps": 1, "dir": "judge"}))
    changes = {"method": {"critic_from": "judge"}, "run": {"steps": 1}}
    onetrunk.train(job("ppo", saved_model("gpt2"), **changes))
    export("run out --push me/mine")
    repo, name = hub.repos["me/mine"], "critic/critic.safetensors"
    assert bytes(tmp_path) in Path("out", name).read_bytes()
    assert_no_path_in(repo, tmp_path)
    assert_close(load(repo.files[name]), load_file(f"out/{name}"), atol=0, rtol=0)


def test_flags_that_would_have_no_effect_are_refused(hub, capsys):
    export("full out")
    assert "--public is for" in refusal(capsys, "full other --public")
    assert "Name the folder" in refusal(capsys, "full")
    assert "uploaded as it is" in refusal(capsys, "out --push me/mine --merge")
    assert "out exists" in refusal(capsys, "full out --push me/mine")
    assert not hub.repos


@pytest.mark.full
def test_the_variables_of_the_hub_reach_a_new_process(hub):
    command = [sys.executable, "-m", "onetrunk", "export", "full", "--push", "me/mine"]
    subprocess.run([*command, "--checkpoint", "last"], check=True)
    assert set(hub.repos["me/mine"].files) == WHOLE
