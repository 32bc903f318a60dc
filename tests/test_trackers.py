"""Each tracker with its real client, by reading back what that stored. Nothing uses a network."""

import json
import math
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import pytest
from pydantic import TypeAdapter

import onetrunk
from jobs import changed, job, killed_after, lines
from onetrunk.config.load import load_config
from onetrunk.core import versions
from onetrunk.core.errors import UsageError
from onetrunk.monitoring.config import NAMES, TrackerConfig
from onetrunk.monitoring.trackers.group import KEPT, Trackers

ODD_NAMES = ["f1@5 (%)", "f1#5 (%)", "../up", "a//b/", "größe 长", "x" * 300]


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    """The clients read these once, so none is imported at the top."""
    home = str(tmp_path_factory.mktemp("wandb"))
    others = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB_", "MLFLOW_"))}
    ours = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        **{f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")},
        **{f"WANDB_{kind}_DIR": home for kind in ("CACHE", "CONFIG", "DATA")},
    }
    with patch.dict(os.environ, others | ours, clear=True):
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Shared, since MLflow takes seconds to set up a database."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/shared.db"


@pytest.fixture
def entries(store):
    return {name: {"name": name} for name in NAMES} | {"mlflow": {"name": "mlflow", "uri": store}}


def tracking(*entries, history=(), settings=None, folder="run"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    configs = [TypeAdapter(TrackerConfig).validate_python(entry) for entry in entries]
    return Trackers(configs, Path(folder), settings or {}, history)


def numbered(*steps):
    return [{"step": step, "loss": step / 4} for step in steps]


def track(trackers, steps):
    for line in steps:
        trackers.log(line)
    trackers.close(failed=False)


def noted(name):
    return json.loads(Path("run/trackers.json").read_text())[name]


def events(folder="run/tensorboard"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(folder).Reload()


def wandb_records(kind):
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime)
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json"]
    texts = [subprocess.check_output([*command, file], text=True) for file in files]
    records = [json.loads(line) for text in texts for line in text.splitlines()]
    return [record[kind] for record in records if record["type"] == kind]


def mlflow_client(uri):
    from mlflow import MlflowClient

    return MlflowClient(uri)


def stored(name, uri=None):
    """Each figure's steps and values, with any that are there twice."""
    if name == "tensorboard":
        found = events()
        tags = found.Tags()["scalars"]
        return {tag: [(e.step, e.value) for e in found.Scalars(tag)] for tag in tags}
    if name == "wandb":
        return series([r["item"] for r in wandb_records("history")], "_step")
    client, run = mlflow_client(uri), noted("mlflow")["id"]
    return {
        key: sorted((metric.step, metric.value) for metric in client.get_metric_history(run, key))
        for key in client.get_run(run).data.metrics
    }


def series(records, step="step"):
    found = defaultdict(list)
    for record in records:
        for key, value in record.items():
            if key != step and not key.startswith("_") and value is not None:
                found[key].append((record[step], value))
    return dict(found)


def assert_mirrors(found, records, but=()):
    wanted = series(records)
    assert found.keys() == wanted.keys()
    for key, points in wanted.items():
        assert [step for step, _ in found[key]] == [step for step, _ in points], key
        if not key.startswith(but):
            assert dict(found[key]) == pytest.approx(dict(points), rel=1e-6), key


@pytest.mark.full
def test_a_resumed_run_goes_on_in_each_tracker(saved_model, store):
    """Step 3 is trained twice, and step 4 is lost before it is logged."""
    trackers = [
        "tensorboard",
        {"name": "wandb", "project": "p", "entity": "e", "group": "g", "tags": ["t"]},
        {"name": "mlflow", "uri": store, "experiment": "vowels", "run_name": "first"},
    ]
    config = job("ppo", saved_model("gpt2"), run={"steps": 4, "save_every": 2}, trackers=trackers)
    config = changed(config, optimizer={"schedule": "constant"})
    killed_after(3, config)
    identities, client = Path("run/trackers.json").read_text(), mlflow_client(store)
    assert client.get_run(noted("mlflow")["id"]).info.status == "FAILED"

    logged = onetrunk.train(changed(config, run={"steps": 5}), resume=True).metrics
    assert [line["step"] for line in logged] == [1, 2, 3, 4, 5]
    assert Path("run/trackers.json").read_text() == identities
    assert_mirrors(stored("tensorboard"), logged)
    for name in ("wandb", "mlflow"):  # these keep the first pass of a step
        assert_mirrors(
            stored(name, store), logged, but=("seconds", "tokens_per", "peak_", "planned_")
        )

    assert b"name: ppo" in events().Tensors("config")[-1].tensor_proto.string_val[0]
    first, second = wandb_records("run")
    assert first["run_id"] == second["run_id"] == noted("wandb")["id"] and second["resume"]
    place = [second[key] for key in ("project", "entity", "run_group", "tags", "display_name")]
    assert place == ["p", "e", "g", ["t"], "run"]
    assert second["config"]["update"]["run"]["steps"] == 5
    assert [record["exit_code"] for record in wandb_records("exit")] == [1, 0]
    (run,) = client.search_runs([client.get_experiment_by_name("vowels").experiment_id])
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert (run.data.params["run.steps"], run.data.tags["resumed.run.steps"]) == ("4", "5")


@pytest.mark.full
def test_trackers_are_off_until_named_then_get_the_history_and_go_with_the_run(saved_model):
    config = job("sft", saved_model("gpt2"), run={"steps": 2})
    onetrunk.train(config)
    assert not any(Path("run", name).exists() for name in KEPT)

    config["trackers"] = list(NAMES)
    logged = onetrunk.train(config, resume=True).metrics
    shutil.copy("run/mlflow/mlflow.db", "added.db")
    for name in NAMES:
        assert_mirrors(stored(name, f"sqlite:///{Path('added.db').resolve()}"), logged)

    earlier = noted("wandb"), noted("mlflow")
    logged = onetrunk.train(changed(config, run={"steps": 1, "seed": 1}), overwrite=True).metrics
    assert noted("wandb") != earlier[0] and noted("mlflow") != earlier[1]
    for name in NAMES:
        assert_mirrors(stored(name, f"sqlite:///{Path('run/mlflow/mlflow.db').resolve()}"), logged)
    assert {path.name for path in Path().iterdir()} == {"run", "added.db"}


@pytest.mark.parametrize("name", ["tensorboard", "mlflow"])
def test_steps_that_a_tracker_missed_are_sent_on_resume(entries, store, name):
    track(tracking(entries[name]), numbered(1))
    track(tracking(entries[name], history=numbered(1, 2, 3)), numbered(4))
    assert_mirrors(stored(name, store), numbered(1, 2, 3, 4))


def test_online_it_is_the_server_that_says_which_steps_wandb_has():
    from wandb import Run

    with patch.object(Run, "offline", False), patch.object(Run, "step", 3):
        trackers = tracking("wandb", history=numbered(1, 2, 3))
    track(trackers, numbered(4))
    assert stored("wandb") == series(numbered(3, 4))


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_file_that_a_kill_cut_short_loses_no_step(name):
    track(tracking(name), numbered(*range(1, 31)))
    (file,) = [*Path("run").glob("tensorboard/events*"), *Path("run").glob("wandb/off*/*.wandb")]
    os.truncate(file, file.stat().st_size * 2 // 3)
    track(tracking(name, history=numbered(*range(1, 31))), numbered(31))
    assert_mirrors(stored(name), numbered(*range(1, 32)))


@pytest.mark.parametrize("name", NAMES)
def test_odd_names_survive_and_what_is_not_a_number_is_a_gap(entries, store, name):
    odd = {key: at for at, key in enumerate([*ODD_NAMES, "half \ud83d"])}
    gaps = {"none": None, "nan": math.nan, "huge": math.inf, "word": "a"}
    track(tracking(entries[name], settings={"args": odd}), [{"step": 1, **odd, **gaps}])
    found = stored(name, store)
    assert sorted(found.values()) == [[(1, at)] for at in odd.values()]
    assert found.keys() >= ({"größe 长"} if name == "mlflow" else set(ODD_NAMES))


def test_secrets_and_rows_stay_out_of_the_settings(entries, store):
    settings = {
        "model": {"load_kwargs": {"token": "s3cret"}},
        "data": {"train": ["s3cret", "rows"], "max_prompt_tokens": 5},
        "rewards": [{"args": {"judge_api_key": "s3cret", "scale": 2}}],
    }
    tracking(entries["mlflow"], settings=settings).close(failed=False)
    assert mlflow_client(store).get_run(noted("mlflow")["id"]).data.params == {
        "data.train": "2 rows",
        "data.max_prompt_tokens": "5",
        "rewards.0.args.scale": "2",
    }


def test_the_scripts_own_wandb_run_is_left_alone():
    import wandb

    with wandb.init(dir="theirs") as theirs:
        track(tracking("wandb"), numbered(1))
        assert wandb.run is theirs and noted("wandb")["id"] != theirs.id
        theirs.log({"own": 1})
        assert "own" in dict(theirs.summary) and "loss" not in dict(theirs.summary)
    assert stored("wandb") == series(numbered(1))


def test_the_scripts_own_mlflow_run_is_left_alone_and_its_store_is_used(store, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    with mlflow.start_run() as theirs:
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from the environment")
        track(tracking("mlflow"), numbered(1))
        assert mlflow.active_run() is theirs
        still = mlflow.get_run(theirs.info.run_id)
        assert (still.info.status, still.data.metrics) == ("RUNNING", {})
    assert stored("mlflow", store) == series(numbered(1))
    experiment = mlflow.get_experiment_by_name("from the environment")
    assert mlflow.get_run(noted("mlflow")["id"]).info.experiment_id == experiment.experiment_id
    assert str(Path("run").resolve()) not in experiment.artifact_location
    assert not Path("run/mlflow").exists()


def test_a_deleted_mlflow_run_is_made_again(entries, store):
    track(tracking(entries["mlflow"]), numbered(1))
    mlflow_client(store).delete_run(deleted := noted("mlflow")["id"])
    track(tracking(entries["mlflow"], history=numbered(1)), numbered(2))
    assert noted("mlflow")["id"] != deleted
    assert stored("mlflow", store) == series(numbered(1, 2))


def test_runs_of_one_name_get_folders_of_their_own_under_dir():
    entry = {"name": "tensorboard", "dir": "boards"}
    track(tracking(entry, folder="a/run"), numbered(1))
    track(tracking(entry, folder="b/run"), numbered(1, 2))
    track(tracking(entry, folder="b/run", history=numbered(1, 2)), numbered(3))
    steps = {str(f): [e.step for e in events(str(f)).Scalars("loss")] for f in Path().glob("bo*/*")}
    assert steps == {"boards/run": [1], "boards/run.2": [1, 2, 3]}
    assert len({file.name.split(".")[3] for file in Path("boards/run.2").iterdir()}) == 2  # seconds


def test_a_tracker_that_fails_warns_once_and_catches_up(saved_model, entries, store, caplog):
    from mlflow import MlflowClient

    log_batch, calls = MlflowClient.log_batch, []

    def failing_at_the_first_step(*args, **options):
        calls.append(args)
        if len(calls) == 2:
            raise ConnectionError("https://me:s3cret@host is down")
        return log_batch(*args, **options)

    config = job("sft", saved_model("gpt2"), run={"steps": 3}, trackers=[entries["mlflow"]])
    with patch.object(MlflowClient, "log_batch", failing_at_the_first_step):
        onetrunk.train(config)
    assert caplog.text.count("mlflow failed: https://host is down. Training goes on") == 1
    assert len(calls) == 3  # the settings, the failure, and all steps at the end
    assert_mirrors(stored("mlflow", store), lines("run/metrics.jsonl"))


def test_a_tracker_that_fails_to_the_end_does_not_harm_another(entries, store, caplog):
    trackers = tracking("tensorboard", entries["mlflow"])
    mlflow_client(store).delete_run(noted("mlflow")["id"])
    track(trackers, numbered(1, 2))
    assert "--resume sends the steps that it lacks" in caplog.text
    assert stored("tensorboard") == series(numbered(1, 2))


def test_damaged_identities_start_new_runs(caplog):
    Path("run").mkdir()
    Path("run/trackers.json").write_text("[")
    track(tracking("tensorboard", history=numbered(1)), numbered(2))
    assert "is damaged" in caplog.text and stored("tensorboard") == series(numbered(1, 2))


@pytest.mark.parametrize(
    "entry, message",
    [
        ({"name": "tensorboard", "dir": "file/boards"}, "tensorboard cannot start: .*directory"),
        ({"name": "wandb", "project": "a/b"}, "wandb cannot start: Invalid project name"),
        ({"name": "mlflow", "uri": "mlruns"}, "mlflow cannot start: .*sqlite"),
    ],
)
def test_a_tracker_that_cannot_start_leaves_no_run(saved_model, entry, message):
    Path("file").touch()
    with pytest.raises(UsageError, match=f"trackers.0: {message}"):
        onetrunk.train(job("sft", saved_model("gpt2"), trackers=[entry]))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "entry", [{"name": "tensorboard", "dir": "file/boards"}, {"name": "mlflow", "uri": "mlruns"}]
)
def test_an_unusable_place_is_found_before_a_run_is_replaced(saved_model, entry):
    Path("file").touch()
    onetrunk.train(job("sft", saved_model("gpt2")))
    with pytest.raises(UsageError, match="cannot start"):
        onetrunk.train(job("sft", saved_model("gpt2"), trackers=[entry]), overwrite=True)
    assert Path("run/model/config.json").is_file()


@pytest.mark.parametrize(
    "entry, message",
    [
        ("WandB", "there is no tracker 'WandB'. Did you mean 'wandb'"),
        ({"project": "p"}, "needs a name"),
        ({"name": "wandb", "mode": "off"}, "trackers.0.mode"),
        ({"name": "tensorboard", "project": "p"}, "trackers.0.project: unknown key"),
        ({"name": "mlflow", "uri": "postgresql://me:s3cret@host/db"}, "MLFLOW_TRACKING_URI"),
        ({"name": "mlflow", "uri": "https://s3cret@host"}, "MLFLOW_TRACKING_URI"),
        ({"name": "mlflow", "uri": "https://host?token=s3cret"}, "MLFLOW_TRACKING_URI"),
    ],
)
def test_a_wrong_entry_is_named(entry, message):
    with pytest.raises(UsageError, match=message) as caught:
        load_config(job("sft", "./absent", trackers=[entry]))
    assert "s3cret" not in str(caught.value)


def test_a_repeated_or_missing_tracker_is_refused_before_the_model_loads(monkeypatch):
    with pytest.raises(UsageError, match=r"trackers\.1: wandb is listed twice"):
        onetrunk.train(job("sft", "./absent", trackers=["wandb", "wandb"]))
    real = versions.installed_version
    monkeypatch.setattr(versions, "installed_version", lambda n: None if n == "wandb" else real(n))
    with pytest.raises(UsageError, match=r"trackers\.0 needs wandb.*pip install"):
        onetrunk.train(job("sft", "./absent", trackers=["wandb"]))
