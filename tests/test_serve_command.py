"""`onetrunk serve-reward` as it is typed."""

import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import tiny
from onetrunk.cli import main
from onetrunk.cli.serve import listen
from servers import HOST, PATIENCE, save_judge


@pytest.fixture(autouse=True)
def _a_judge(_in_a_scratch_folder, monkeypatch):
    monkeypatch.delenv("ONETRUNK_REWARD_TOKEN", raising=False)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    save_judge("judge", ["bad", "good"])


def refusal(flags, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["serve-reward", *flags.split()])
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.mark.full
def test_the_command_serves_until_it_is_interrupted(request):
    # A background job ignores SIGINT, and the server would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    flags = "judge --port 0 --label 1 --template {completion}. --max-request-size 1KiB"
    command = [sys.executable, "-m", "onetrunk", "serve-reward", *flags.split()]
    environment = os.environ | {"ONETRUNK_REWARD_TOKEN": "secret"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as server:
        try:
            line = server.stdout.readline()
            assert line.startswith(f"Serving judge at http://{HOST}:")
            with httpx2.Client(base_url=line.split()[-1], trust_env=False, timeout=PATIENCE) as web:
                sent = {"samples": [{"prompt": "a", "completion": "so"}]}
                assert web.get("health").json()["max_request_bytes"] == 1024
                assert web.post("score", json=sent).status_code == 401
                answer = web.post("score", json=sent, headers={"Authorization": "Bearer secret"})
            server.send_signal(signal.SIGINT)
            assert (server.wait(PATIENCE), server.stderr.read()) == (130, "")
        finally:
            server.kill()
    model = AutoModelForSequenceClassification.from_pretrained("judge")
    logits = model(torch.tensor([tiny.tokenizer().encode("so.")])).logits
    assert answer.json()["scores"] == pytest.approx(logits.softmax(-1)[:, 1].tolist(), abs=1e-6)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "onetrunk", "serve-reward", "--help"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-request-size" in ran.stdout
    assert " torch\n" not in ran.stderr and " fastapi\n" not in ran.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("./absent", "error: MODEL: cannot load"),
        ("judge", "error: --label: say which class to reward: bad, good"),
        ("judge --label good --template {prompt}", "error: --template: should hold {completion}"),
        ("judge --label good --device gpu", "error: --device: should be cpu"),
        ("judge --label good --device cuda:99", "error: --device: this machine has no cuda:99"),
        ("judge --label good --memory-limit 2MiB", "error: --memory-limit: the job needs"),
        ("judge --label good --memory-limit much", "error: --memory-limit: should be"),
        ("judge --max-request-size big", "error: --max-request-size: should be a size"),
        ("judge --token \u00e9", "error: --token: a token is made of ASCII"),
    ],
)
def test_a_mistake_names_its_flag(flags, cause, capsys):
    assert cause in refusal(f"{flags} --port 0", capsys)


def test_a_model_with_its_own_code_names_the_flag_that_trusts_it(capsys):
    own = {"model_type": "own_served", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    Path("judge/config.json").write_text(json.dumps(own))
    assert "set --trust-remote-code." in refusal("judge --port 0", capsys)


def test_a_taken_port_is_found_before_the_model_is_looked_at(capsys):
    with listen(HOST, 0) as taken:
        port = taken.getsockname()[1]
        assert f"--port: {port} is in use" in refusal(f"./absent --port {port}", capsys)


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr("onetrunk.core.versions.installed_version", {"fastapi": "99"}.get)
    assert 'Run: pip install "uvicorn>=' in refusal("judge --port 0", capsys)


@pytest.mark.parametrize(
    ("host", "flags", "warns"),
    [(HOST, [], False), ("0.0.0.0", [], True), ("0.0.0.0", ["--token", "secret"], False)],
)
def test_an_open_server_warns_beyond_loopback(host, flags, warns, monkeypatch, caplog):
    unbound = nullcontext(SimpleNamespace(getsockname=lambda: (host, 8000)))
    monkeypatch.setattr("onetrunk.cli.serve.listen", lambda *_: unbound)
    main(["serve-reward", "judge", "--label", "good", "--host", host, *flags])
    assert ("Anyone who can reach" in caplog.text) == warns
