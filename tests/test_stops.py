"""A run that is stopped saves, however its reward behaves, and never seems to have succeeded."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import yaml

import onetrunk
from jobs import checkpoints, job
from onetrunk import TrainingError, UsageError, cli
from onetrunk.monitoring.terminal import Display
from onetrunk.scoring.rewards.config import UrlRewardConfig
from onetrunk.scoring.rewards.connection import Connection, NoAnswer
from onetrunk.training.run_folder import signals
from servers import scripted


def in_second_step(action):
    calls = count(1)

    def reward(completions):
        if next(calls) == 2:
            action()
        return list(map(len, completions))

    return reward


def hang(number=signal.SIGTERM):
    signal.raise_signal(number)
    time.sleep(60)


def swallow():
    with suppress(BaseException):
        hang()


def hang_again():
    swallow()
    time.sleep(60)


@pytest.fixture
def _hearing_hangups():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.usefixtures("_hearing_hangups")
@pytest.mark.parametrize(
    ("action", "status"), [(lambda: hang(signal.SIGHUP), 129), (swallow, 143), (hang_again, 143)]
)
def test_a_signal_in_a_reward_saves_at_once(make_config, monkeypatch, action, status):
    monkeypatch.setattr(signals, "_SECONDS_TO_CLEAN_UP", 0.05)
    start = time.monotonic()
    with pytest.raises(SystemExit, match=str(status)):
        onetrunk.train(make_config(rewards=[in_second_step(action)], run={"dir": "run"}))
    assert checkpoints() == [1] and time.monotonic() - start < 50


def test_a_signal_cancels_an_async_reward_and_saves(make_config):
    calls, cancelled = count(1), threading.Event()

    async def reward(completions):
        if next(calls) == 2:
            try:
                await asyncio.sleep(0.05)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                cancelled.set()
                raise
        return list(map(len, completions))

    with pytest.raises(SystemExit, match="143"):
        onetrunk.train(make_config(rewards=[reward], run={"dir": "run"}))
    assert checkpoints() == [1] and cancelled.wait(30)


@pytest.mark.usefixtures("_hearing_hangups")
def test_nohup_is_respected(make_config):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    reward = in_second_step(lambda: signal.raise_signal(signal.SIGHUP))
    assert len(onetrunk.train(make_config(rewards=[reward], run={"steps": 2})).metrics) == 2


def test_an_exit_in_a_reward_is_a_failure(make_config):
    with pytest.raises(TrainingError, match=r"called sys\.exit"):
        onetrunk.train(make_config(rewards=[in_second_step(sys.exit)], run={"dir": "run"}))
    assert checkpoints() == [1]


@pytest.mark.full
@pytest.mark.usefixtures("_hearing_hangups")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_several_processes_save_while_a_reward_hangs(saved_model, number):
    Path("slow.py").write_text(
        "import time\ncalls = []\ndef reward(completions):\n    calls.append(1)\n"
        "    if len(calls) == 3:\n        open('reached', 'w').close()\n        time.sleep(600)\n"
        "    return list(map(len, completions))\n"
    )
    sections = {"rewards": ["slow.py:reward"], "distributed": {"processes": 2}}
    Path("job.yaml").write_text(yaml.safe_dump(job("ppo", saved_model("gpt2"), **sections)))
    with subprocess.Popen([sys.executable, "-m", "onetrunk", "train", "job.yaml"]) as process:
        try:
            while process.poll() is None and not Path("reached").exists():
                time.sleep(0.05)
            process.send_signal(number)
            assert process.wait(60) == 128 + number
        finally:
            process.kill()
    assert checkpoints() == [1]


def test_the_time_out_covers_headers_that_trickle():
    def trickle(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
        for _ in range(100):
            handler.wfile.write(b"a")
            time.sleep(0.05)

    with scripted(trickle) as (url, _):
        server = Connection("key", "url", UrlRewardConfig(url=url, timeout=0.3, retries=0))
        start = time.monotonic()
        with pytest.raises(NoAnswer, match=r"no answer within 0\.3 s"):
            server.ask("/score", b"{}")
        assert time.monotonic() - start < 3
        server.close()


def test_a_closed_output_ends_no_run(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with suppress(BrokenPipeError), os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        Display(3).resumed(1, Path("run"))
        Path("shown").touch()
    assert Path("shown").exists()


def test_text_reaches_the_terminal_as_text(capsys, monkeypatch):
    text, shown = "[/b] :x: \x1b[2J\x9b \u0645\u200c\u0631", "[/b] :x:  [2J  \u0645\u200c\u0631"
    Display(3).resumed(1, Path(text))
    assert shown in capsys.readouterr().out

    def refuse(_arguments):
        raise UsageError(text)

    monkeypatch.setattr("onetrunk.cli.app.run", refuse)
    with pytest.raises(SystemExit):
        cli.main([])
    assert shown in capsys.readouterr().err
