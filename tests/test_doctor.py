"""The doctor reports what is broken, and survives it."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from threading import Event

import psutil
import pytest

from onetrunk.cli.doctor import children, command, machine, step, trials
from onetrunk.cli.doctor.children import Outcome, run_checks
from onetrunk.cli.doctor.findings import Finding
from onetrunk.core import versions
from onetrunk.core.errors import TrainingError
from onetrunk.data.tokens.table import _cache_folder
from onetrunk.engine.backends.base import Engine

CHECKS = """
import os, signal, subprocess, sys, time
from pathlib import Path

def check(name, folder):
    if name == "crash":
        print("last words", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "raise":
        raise ValueError("no good")
    if name == "spawn":
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid
    if name == "hang":
        time.sleep(600)
    return os.environ.get(name) if name.isupper() else os.getpid()
"""
GIB = 2**30
SEEN = {
    "torch": "2.13.0",
    "cuda": "13.0",
    "cores": 8,
    "instructions": "AVX2",
    "memory": [GIB, 2 * GIB],
    "gpus": [],
    "default": "cpu, in fp32",
}


@pytest.fixture
def module(monkeypatch):
    """Puts a module in front of the installed ones, for child processes."""
    (site := Path("site").absolute()).mkdir()
    monkeypatch.syspath_prepend(site)
    return lambda name, text: (site / f"{name}.py").write_text(text)


@pytest.fixture
def checked(module):
    module("checks", CHECKS)
    return lambda *names: dict(run_checks("checks:check", names))


@pytest.fixture
def without_children(monkeypatch):
    monkeypatch.setattr(command, "run_checks", lambda *_: [("devices", Outcome(SEEN))])


def pretend(monkeypatch, changes):
    real = versions.installed_version
    monkeypatch.setattr(versions, "installed_version", lambda name: changes.get(name, real(name)))


def report(capsys, quick=True):
    is_well = command.doctor(as_json=True, quick=quick)
    sections = json.loads(capsys.readouterr().out)
    assert sections.pop("ok") == is_well
    return is_well, {title: {f["name"]: f for f in found} for title, found in sections.items()}


def test_a_quick_look_needs_no_torch_in_the_doctors_own_process():
    program = (
        "import sys; from onetrunk.cli.doctor.command import doctor;"
        "assert doctor(False, True) and 'torch' not in sys.modules"
    )
    text = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert f"{versions.installed_version('torch')}, built for" in text
    assert text.endswith("Nothing failed.\n") and "Engines" not in text


def test_a_torch_that_cannot_be_imported_is_a_finding(module, capsys):
    module("torch", "raise OSError('libcudnn.so.9: cannot open shared object file')")
    is_well, found = report(capsys, quick=False)
    torch = found["devices"]["torch"]
    assert not is_well and "precisions" not in found
    assert torch["detail"].startswith("OSError: libcudnn.so.9") and "pip check" in torch["remedy"]


def test_an_old_library_fails_with_its_remedy(without_children, monkeypatch, capsys):
    pretend(monkeypatch, {"peft": "0.1.0", "deepspeed": "0.9.0"})
    assert not command.doctor(as_json=False, quick=True)
    text = capsys.readouterr().out
    assert "but 0.1.0 is installed" in text and 'Run: pip install "peft>=' in text
    assert text.endswith("Failed: peft, deepspeed.\n")


def test_a_missing_extra_is_no_failure_and_is_not_tried(without_children, monkeypatch, capsys):
    pretend(monkeypatch, {"deepspeed": None, "bitsandbytes": None})
    asked = []

    def all_well(_function, names, *_):
        asked.extend(names)
        return [(name, Outcome("trains")) for name in names]

    monkeypatch.setattr(trials, "run_checks", all_well)
    is_well, found = report(capsys, quick=False)
    assert is_well and sorted(asked) == ["bf16", "ddp", "fp16", "fp32", "fsdp"]
    assert (
        found["extras"]["deepspeed"]["status"] == found["precisions"]["nf4"]["status"] == "absent"
    )


@pytest.mark.parametrize(("broken", "last"), [("bf16", "ok"), ("fp32", "untried")])
def test_only_a_failure_of_fp32_ends_the_trials(module, monkeypatch, broken, last):
    module("checks", f"def check(name, _): assert name != {broken!r}, 'no kernel'; return 'fine'")
    monkeypatch.setattr(trials, "_STEP", "checks:check")
    found = {finding.name: finding for finding in trials.run_trials(trials.PRECISIONS, 1, Event())}
    remedy = trials.PRECISIONS[broken].remedy
    assert found[broken] == Finding(broken, "AssertionError: no kernel", "failed", remedy)
    assert found["adamw_8bit"].status == last


def test_one_child_goes_on_until_a_check_fails(checked):
    found = checked("a", "b", "crash", "c", "raise", "d")
    assert found["crash"].error == "the process was killed (Killed), after saying: last words"
    assert found["raise"].error == "ValueError: no good"
    a, b, c, d = (found[name].value for name in "abcd")
    assert a == b and len({a, c, d} - {None}) == 3


def test_a_hang_is_reported(checked, monkeypatch):
    monkeypatch.setattr(children, "SECONDS", 0.5)
    assert checked("hang")["hang"].error == "no answer in 0.5 seconds"


def test_nothing_that_a_check_started_outlives_it(checked):
    pid = checked("spawn")["spawn"].value
    _, alive = psutil.wait_procs([p for p in psutil.process_iter() if p.pid == pid], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_checks_are_offline_and_apart_from_any_launcher(checked, monkeypatch):
    for name in ("RANK", "ACCELERATE_USE_FSDP", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "3")
    found = checked("RANK", "ACCELERATE_USE_FSDP", "GLOO_SOCKET_IFNAME", "HF_HUB_OFFLINE")
    assert [outcome.value for outcome in found.values()] == [None, None, "lo", "1"]


@pytest.mark.parametrize("as_json", [False, True])
def test_no_secret_is_shown(module, monkeypatch, capsys, as_json):
    secrets = {
        "HF_TOKEN": "hf_hush1",
        "WANDB_API_KEY": "hush2hush2",
        "ONETRUNK_REWARD_TOKEN": "hush",
        "HF_ENDPOINT": "http://me:hush@3@localhost:1/hush4?key=hush5",
        "HTTPS_PROXY": "me:hush6@localhost:1",
        "HOME": str(Path("hush7").absolute()),
    }
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("ONETRUNK_CACHE", "~/tokens")
    module("torch", "raise OSError('refused hf_hush1 and hush2hush2')")
    command.doctor(as_json, quick=True)
    text = capsys.readouterr().out
    assert "hush" not in text
    assert all(kept in text for kept in ("refused *** and ***", "http://localhost:1", "~/tokens"))


@pytest.mark.parametrize("variable", ["ONETRUNK_CACHE", "XDG_CACHE_HOME"])
def test_a_cache_that_cannot_be_written_is_a_warning(monkeypatch, variable):
    Path("file").touch()
    monkeypatch.delenv("ONETRUNK_CACHE")
    monkeypatch.setenv(variable, str(Path("file/below").absolute()))
    [found] = [finding for finding in machine.check_settings() if finding.name == "token cache"]
    assert (found.status, found.detail) == (
        "warning",
        f"{_cache_folder().parent} cannot be written to",
    )


def test_gpus_are_listed_and_one_that_torch_misses_is_a_warning(monkeypatch):
    Path("nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [f.name for f in machine.check_devices(SEEN) if f.status == "warning"] == ["cuda"]
    gpu = {"name": "A100", "capability": "8.0", "memory": [39 * GIB, 40 * GIB]}
    found = {f.name: f.detail for f in machine.check_devices(SEEN | {"gpus": [gpu]})}
    assert found["cuda:0"] == "A100, capability 8.0, 39.0 of 40.0 GiB free" and "cuda" not in found


@pytest.mark.parametrize("name", ["fp32", "nf4"])
def test_a_trial_passes_only_if_the_weights_move(name, tmp_path, monkeypatch):
    assert step.train(name, tmp_path / "sound").startswith("trains on")
    monkeypatch.setattr(Engine, "_update_weights", lambda *_: None)
    with pytest.raises(TrainingError, match="changed no weight"):
        step.train(name, tmp_path / "broken")


@pytest.mark.full
def test_every_precision_and_engine_works_here_and_leaves_nothing(capsys):
    is_well, found = report(capsys, quick=False)
    tried = {name: f["status"] for name, f in (found["precisions"] | found["engines"]).items()}
    assert is_well and tried == dict.fromkeys(trials.PRECISIONS | trials.ENGINES, "ok")
    assert not list(Path().iterdir())


def test_troubleshooting_quotes_real_messages():
    root = Path(__file__).parents[1]
    nodes = (n for file in root.glob("src/**/*.py") for n in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = (root / "docs/troubleshooting.md").read_text()
    quoted = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    assert quoted and [message for message in quoted if message not in texts] == []
