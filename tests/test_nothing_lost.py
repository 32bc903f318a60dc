"""What saving and overwriting spare, what is checked when read back, and where a run writes."""

import json
import os
import shutil
from pathlib import Path

import pytest

import onetrunk
from jobs import changed, checkpoints, job, snapshot
from onetrunk import Trainer, UsageError, cli
from onetrunk.cli.inference import require_whole_measures
from onetrunk.config.load import load_config
from onetrunk.model.loading.hub import model_folder
from onetrunk.model.loading.manifest import MANIFEST, find_damage
from onetrunk.model.loading.staging import staging
from onetrunk.training.run_folder.rebuild import stored_weights
from onetrunk.training.run_folder.replacing import move_old_run, settle_old_run


def short(base, **changes):
    config = job("sft", base, data={"eval": None, "held_out": 0})
    return changed(config | {"run": {"dir": "run", "steps": 1}}, **changes)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tmp_path_factory.mktemp("trained") / "run"


@pytest.fixture
def config(saved_model, original):
    """Of a finished run of one step. It is trained once, and each test gets a copy."""
    if not original.exists():
        shutil.copytree(onetrunk.train(short(saved_model("gpt2"))).dir, original)
    shutil.copytree(original, "run", dirs_exist_ok=True)
    return short(saved_model("gpt2"))


def put(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def save(folder, files):
    with staging(Path(folder)) as stage:
        put({stage / name: text for name, text in files.items()})


def texts(folder):
    files = snapshot(folder).items()
    return {str(p.relative_to(folder)): v.decode() for p, v in files if p.name != MANIFEST}


def at_each_rename(monkeypatch, folder, work):
    """Return copies of the folder as a kill before each rename would leave it."""
    states, replace = [], os.replace

    def noting(source, target):
        states.append(Path(shutil.copytree(folder, f"killed-{len(states)}")))
        replace(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", noting)
        work()
    return states


def test_a_save_replaces_its_own_files_and_keeps_all_others():
    save("out", {"config.json": "1", "generation_config.json": "1", "critic/critic.bin": "1"})
    put({"out/generation_config.json": "edit", "out/critic/notes": "a", "out/model_1.bin": "b"})
    save("out", {"config.json": "2", "generation_config.json": "2"})
    assert texts("out") == {
        **{"config.json": "2", "generation_config.json": "2"},
        **{"kept-1/generation_config.json": "edit", "critic/notes": "a", "model_1.bin": "b"},
    }


def test_a_kill_while_a_model_is_replaced_leaves_the_old_or_the_new(monkeypatch):
    old = {"config.json": "1", "model.safetensors": "1", "critic/critic.bin": "1"}
    new = {"config.json": "2", "model.safetensors": "2", "tokenizer.json": "2"}
    save("out", old)
    states = at_each_rename(monkeypatch, "out", lambda: save("out", new))
    found = [texts(model_folder(str(state))) for state in states]
    whole = [{name: text for name, text in own.items() if name[0] != "."} for own in found]
    assert whole == [old] + [new] * 4


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_config.json", "tokenizer.json"])
def test_a_strangers_file_in_the_way_is_refused(name):
    put({f"out/{name}": "mine"})
    with pytest.raises(UsageError, match=f"out/{name} is in the way"):
        save("out", {"config.json": "1", "tokenizer.json": "1"})
    assert texts("out") == {name: "mine"}


def test_a_manifest_cannot_claim_a_file_outside_its_folder():
    save("other", {"config.json": "1"})
    listed = json.loads(Path("other", MANIFEST).read_text())["xxh3_128"]
    put(
        {
            f"out/{MANIFEST}": json.dumps(
                {"xxh3_128": {"../other/config.json": listed["config.json"]}}
            )
        }
    )
    save("out", {"config.json": "2"})
    assert texts("other") == {"config.json": "1"}


def test_an_adapter_is_not_saved_over_its_base(config):
    trainer = Trainer(changed(config, model={"name": "run", "lora": {}}, run={"dir": "next"}))
    with pytest.raises(UsageError, match="holds the base model"):
        trainer.save("run/model")


def test_a_resume_keeps_an_edited_card_and_repairs_damage(config, capsys):
    files = snapshot("run/model")
    put({"run/model/README.md": "My licence", "run/model/generation_config.json": '{"top_k": 3}'})
    assert find_damage(Path("run/model")) is None
    weights = Path("run/model/model.safetensors")
    weights.write_bytes(files[weights][:-64] + bytes([1] * 64))
    put({"run/checkpoints/shared/tokenizer_config.json": '{"a": 1}'})
    for flags, folder in (([], "model"), (["--checkpoint", "last"], "checkpoints/shared")):
        with pytest.raises(SystemExit):
            cli.main(["export", "run", "out", *flags])
        assert f"run/{folder} is damaged" in capsys.readouterr().err
    with pytest.raises(UsageError, match="run/model is damaged"):
        Trainer(changed(config, model={"name": "run"}, run={"dir": "next"}))
    onetrunk.train(config, resume=True)
    assert weights.read_bytes() == files[weights]
    assert Path("run/model/README.md").read_text() == "My licence"
    assert "top_k" in Path("run/model/kept-1/generation_config.json").read_text()
    assert find_damage(Path("run/checkpoints/shared"), may_be_edited=False) is None


def test_changed_weights_outlast_a_save_once_their_manifest_is_deleted(config):
    put({"run/model/model.safetensors": "mine"})
    Path("run/model", MANIFEST).unlink()
    save("run/model", {"config.json": "2", "model.safetensors": "2"})
    assert Path("run/model/kept-1/model.safetensors").read_text() == "mine"


def test_the_best_model_is_the_newest_of_a_run_that_has_no_other(config):
    shutil.rmtree("run/checkpoints")
    Path("run/model").rename("run/best")
    assert stored_weights(Path("run"), None) == Path("run/best")


def test_a_checkpoint_is_not_exported_under_an_edited_config(config, capsys):
    written = Path("run/config.yaml")
    written.write_text(written.read_text().replace("top_layers: null", "top_layers: 1"))
    with pytest.raises(SystemExit):
        cli.main(["export", "run", "out", "--checkpoint", "last"])
    assert "model.top_layers: was not set, and is now 1" in capsys.readouterr().err


def test_a_killed_export_can_be_run_again(config, monkeypatch):
    put({"run/model/README.md": "My licence"})
    states = at_each_rename(monkeypatch, "out", lambda: cli.main(["export", "run", "out"]))
    for state in states:
        cli.main(["export", "run", str(state)])
        assert {p.name for p in state.iterdir()} == {p.name for p in Path("out").iterdir()}
        assert find_damage(state) is None


class Typo(onetrunk.Callback):
    def on_start(self, run):
        raise NameError


def test_overwriting_keeps_the_old_run_until_the_new_one_has_saved(config):
    mine = {
        "run/model/LICENSE": "a",
        "run/checkpoints/step-000001/hf/notes": "b",
        "run/wandb/x": "c",
    }
    put(mine)
    files = snapshot("run")
    other = changed(config, data={"train": config["data"]["train"][:4]}, run={"steps": 2})
    with pytest.raises(NameError):
        onetrunk.train(other | {"callbacks": [Typo]}, overwrite=True)
    assert snapshot("run") == files
    onetrunk.train(other, overwrite=True)
    assert checkpoints() == [2] and not Path("run/replaced-run").exists()
    assert sorted(texts("run/kept-1").values()) == sorted(mine.values())


def test_a_kill_while_a_run_is_moved_or_put_back_loses_nothing(config, monkeypatch):
    def files(run):
        return {path.relative_to(run): content for path, content in snapshot(run).items()}

    run, before = Path("run"), files("run")
    states = at_each_rename(monkeypatch, run, lambda: (move_old_run(run), settle_old_run(run)))
    assert len(states) > 10
    for state in states:
        settle_old_run(state)
        assert files(state) == before, state


def test_a_run_stays_in_its_folder_when_the_working_directory_changes(config, monkeypatch):
    class Leaving(onetrunk.Callback):
        def __init__(self):
            os.chdir("away")

    home = Path.cwd()
    Path("away").mkdir()
    trainer = Trainer(changed(config, run={"dir": None}))
    monkeypatch.setenv("ONETRUNK_CACHE", "cache")
    run = onetrunk.train(changed(config, run={"dir": "second"}, callbacks=[Leaving]))
    assert (home / "cache/tokens").is_dir() and os.environ["ONETRUNK_CACHE"] == "cache"
    assert run.dir == home / "second" and (run.dir / "model/config.json").is_file()
    assert trainer.save() == home / "runs/sft-1/model" and not any(Path().iterdir())


def test_trackers_and_downloads_keep_their_places(saved_model):
    trackers = [
        {"name": "tensorboard", "dir": "boards"},
        {"name": "mlflow", "uri": "sqlite:///a.db"},
    ]
    config = load_config(short("a/b", trackers=trackers, model={"load_kwargs": {"cache_dir": "c"}}))
    assert config.trackers[0].dir == Path.cwd() / "boards"
    assert config.trackers[1].uri == f"sqlite:///{Path.cwd()}/a.db"
    assert config.model.load_kwargs["cache_dir"] == str(Path.cwd() / "c")


@pytest.mark.parametrize("entry", ["own.py:score", "length", "http://127.0.0.1:8000", len])
def test_a_flag_adds_a_key_to_an_entry_that_is_only_a_name(entry):
    config = job("ppo", "a/b", rewards=[entry])
    expected = load_config(config).rewards[0].model_copy(update={"weight": 2})
    assert load_config(config, ["--rewards.0.weight", "2"]).rewards == [expected]


def test_eval_does_not_leave_out_a_part_of_the_reward_or_the_rows_preparation():
    lost = {"function": {"python_object": "<lambda>"}}
    for run, change in [
        ({"rewards": [{"metric": "length"}, lost]}, "rewards=[]"),
        ({"data": {"prepare": lost}}, "data.prepare=null"),
    ]:
        with pytest.raises(UsageError, match="got it as a Python object"):
            require_whole_measures([run], [])
        require_whole_measures([run], [change])
