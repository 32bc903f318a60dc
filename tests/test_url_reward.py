"""The `url` reward, against servers that are slow, absent or wrong."""

import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import onetrunk
from jobs import changed, job, lines, snapshot
from onetrunk import UsageError, cli
from onetrunk.config.load import load_config
from onetrunk.core.errors import TrainingError
from onetrunk.scoring.rewards.config import UrlRewardConfig
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.rewards.url import UrlReward
from servers import PATIENCE, lengths, port_of, save_judge, scripted, serving, serving_model

GOOD = (200, b'{"scores": [1, 2.5]}')
TOKEN = "s3cret/token"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Noted rather than waited for."""
    noted = []
    clock = SimpleNamespace(sleep=noted.append, monotonic=time.monotonic)
    monkeypatch.setattr("onetrunk.scoring.rewards.connection.time", clock)
    monkeypatch.delenv("ONETRUNK_REWARD_TOKEN", raising=False)
    return noted


@pytest.fixture
def ppo(saved_model):
    return lambda *rewards, **run: job("ppo", saved_model("gpt2"), rewards=list(rewards), run=run)


@pytest.fixture
def stopped():
    with serving() as url:
        pass
    return url


def call(url, completions=("a", "bb"), **options):
    rows = [{"prompt": "p", "private": 1}] * len(completions)
    reward = UrlReward("rewards.0", "mine", UrlRewardConfig(url=url, **options))
    return reward(Samples(rows, list(completions), [[7]] * len(rows), 1))


def test_passing_failures_are_retried_with_growing_pauses(pauses):
    failures = [(500, b""), (429, b"", ("Retry-After", "7")), lambda _: None, *[(503, b"")] * 2]
    with scripted(*failures, GOOD) as (url, asked):
        assert call(url) == [1, 2.5]
    assert pauses == [1, 7, 14, 28, 30]
    assert asked[-1]["samples"][0] == {"prompt": "p", "completion": "a", "columns": {}}


def test_retries_end(pauses):
    expected = r"'mine' gave up .* after 3 tries: status 502 \(down\)"
    with scripted((502, b"down")) as (url, asked), pytest.raises(TrainingError, match=expected):
        call(url, retries=2)
    assert (len(asked), pauses) == (3, [1, 2])


@pytest.mark.parametrize("trickles", [False, True])
def test_a_slow_answer_is_given_up_and_asked_for_again(trickles, caplog):
    over = Event()

    def slow(handler):
        if trickles:
            handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        deadline = time.monotonic() + PATIENCE
        while not over.wait(0.01) and time.monotonic() < deadline:
            handler.wfile.write(b" " * trickles)

    with scripted(slow, GOOD) as (url, _):
        assert call(url, timeout=0.3) == [1, 2.5]
        over.set()
    assert "no answer within 0.3 s" in caplog.text


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((200, b"<html>\x1b[2J"), r"not JSON: '<html> \[2J'"),
        ((200, b"[1, 2]"), r"returned \[1, 2\]. It should return an object"),
        ((200, b'{"scores": [1]}'), "1 scores for 2 samples"),
        ((200, b'{"scores": [1, NaN]}'), "NaN for the completion 'bb'"),
        ((200, b'{"scores": [1, 1e39]}'), r"1e\+39 for"),
        ((200, b'{"scores": [null, 1]}'), "null for the completion 'a'"),
        ((200, b'{"scores": ["1", 1]}'), '"1" for'),
        ((200, b'{"scores": [true, 1]}'), "true for"),
        ((200, b'{"scores": [[1], 1]}'), r"\[1\] for"),
        ((200, b"plain", ("Content-Encoding", "gzip")), "cannot be decompressed"),
        ((422, b'{"detail": "too long."}'), r"status 422 \(too long\)"),
        ((404, b""), "status 404.* without a route"),
        ((307, b"", ("Location", "/elsewhere")), "status 307"),
    ],
)
def test_a_wrong_answer_stops_at_once(answer, cause):
    with scripted(answer) as (url, asked), pytest.raises(UsageError, match=f"'mine' .*{cause}"):
        call(url)
    assert len(asked) == 1


@pytest.mark.parametrize("health", [b"[]", b'{"columns": "a"}', b'{"max_request_bytes": "1"}'])
def test_a_wrong_health_answer_stops_too(health):
    with scripted(GOOD, health=health) as (url, _), pytest.raises(UsageError, match="from /health"):
        call(url)


def test_requests_are_split_to_fit_the_servers_limit():
    texts, sizes = [letter * count for letter in "a\u00e9" for count in range(20)], []
    with serving(lambda samples: sizes.append(len(samples)) or lengths(samples), limit=300) as url:
        assert call(url, texts) == list(map(len, texts))
        with pytest.raises(UsageError, match="server takes 300"):
            call(url, ["a" * 300])
    assert len(sizes) > 1 and max(sizes) > 1


def test_threads_may_call_at_once():
    with serving() as url, ThreadPoolExecutor(4) as pool:
        reward = UrlReward("rewards.0", "mine", UrlRewardConfig(url=url))
        calls = [Samples([{"prompt": ""}], ["a" * count], [[7]], 1) for count in range(12)]
        assert list(pool.map(reward, calls)) == [[count] for count in range(12)]


def test_loopback_is_not_reached_through_a_proxy(monkeypatch):
    with serving() as url, scripted(GOOD) as (proxy, asked):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.delenv("NO_PROXY", raising=False)
        assert call(url) == [1, 2] and not asked


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"url": "127.0.0.1:8000"}, "url: should be an address"),
        ({"url": "http://127.0.0.1:99999"}, "url: should be an address"),
        ({"url": "http://me:s3cret@127.0.0.1"}, "url: should have no user"),
        ("http://127.0.0.1?key=s3cret", "url: should have no user"),
        ({"token": "s3cret", "url": "http://127.0.0.1"}, "takes no token.* ONETRUNK_REWARD_TOKEN"),
        ({"url": "http://127.0.0.1", "token_env": "s3cret"}, "token_env: should be the name"),
        ({"url": "http://127.0.0.1", "timeout": 0}, "timeout: should be greater"),
        ({"url": "http://127.0.0.1", "model": "judge"}, "exactly one of"),
    ],
)
def test_a_wrong_entry_is_refused_without_its_secret(entry, cause, ppo):
    with pytest.raises(UsageError, match=rf"rewards\.0.*{cause}") as refusal:
        load_config(ppo(entry))
    assert "s3cret" not in str(refusal.value)


def test_the_token_is_sent_and_written_nowhere(ppo, monkeypatch, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    with serving(token=TOKEN) as url:
        config = ppo({"url": url, "token_env": "ONETRUNK_MINE"}, steps=1)
        for token, cause in [("", "not set"), ("other", "401.* ONETRUNK_MINE"), ("a\nb", "ASCII")]:
            monkeypatch.setenv("ONETRUNK_MINE", token)
            with pytest.raises(UsageError, match=cause):
                onetrunk.train(config)
        monkeypatch.setenv("ONETRUNK_MINE", TOKEN)
        onetrunk.train(config)
    monkeypatch.setenv("ONETRUNK_REWARD_TOKEN", TOKEN)
    echoes = [(status, f"bad: {TOKEN}".encode()) for status in (500, 403)]
    with scripted(*echoes) as (url, _), pytest.raises(UsageError, match=r"bad: \*\*\*") as refusal:
        call(url)
    assert TOKEN not in f"{refusal.value}{caplog.text}{capsys.readouterr()}"
    assert not any(TOKEN.encode() in content for content in snapshot("run").values())


def test_ppo_through_a_server_that_restarts_equals_ppo_with_the_local_model(ppo, monkeypatch):
    entry = {"model": save_judge("judge")}
    shared = {"name": "judge", "weight": 2}
    local = onetrunk.train(ppo(entry | shared, steps=3, dir="local"))
    with ExitStack() as server:
        url, calls, restarts = server.enter_context(serving_model(entry)), [], []

        def stop_in_step_two(completions):
            calls.append(completions)
            if len(calls) == 3:
                server.close()
            return [0] * len(completions)

        def restart(_pause):
            if len(calls) >= 3 and not restarts:  # a busy machine may cause other retries
                restarts.append(server.enter_context(again))

        again = serving_model(entry, port=port_of(url), limit=250)
        monkeypatch.setattr("onetrunk.scoring.rewards.connection.time.sleep", restart)
        remote = onetrunk.train(ppo(stop_in_step_two, {"url": url} | shared, steps=3))
    assert restarts == [url]
    for name in ("reward", "reward/judge", "loss", "eval/reward/judge"):
        ours, theirs = ([m[name] for m in run.metrics if name in m] for run in (remote, local))
        assert ours and ours == pytest.approx(theirs, abs=1e-4)
    weights = [load_file(run.dir / "model/model.safetensors") for run in (remote, local)]
    assert_close(*weights, atol=1e-3, rtol=0)


def test_a_run_that_lost_its_server_resumes_with_another(ppo):
    with ExitStack() as first, serving() as other:
        url, calls = first.enter_context(serving()), []

        def stop_in_step_two(completions):
            calls.append(completions)
            if len(calls) == 3:
                first.close()
            return [0] * len(completions)

        with pytest.raises(TrainingError, match="'url' gave up"):
            onetrunk.train(ppo(stop_in_step_two, {"url": url}, steps=2))
        moved = {"url": other, "timeout": 50, "retries": 1}
        with pytest.raises(UsageError, match=r"rewards\.1\.weight: was 1"):
            onetrunk.train(ppo(stop_in_step_two, moved | {"weight": 2}, steps=2), resume=True)
        onetrunk.train(ppo(stop_in_step_two, moved, steps=2), resume=True)
    assert [line["step"] for line in lines("run/metrics.jsonl") if "reward/url" in line] == [1, 2]


def test_the_server_is_checked_before_any_weights_load(ppo, stopped, monkeypatch, saved_model):
    monkeypatch.setattr(
        "onetrunk.model.loading.hub.load_weights", lambda *_, **__: pytest.fail("loaded")
    )
    judge = {"model": save_judge("judge")}
    with pytest.raises(UsageError, match=r"gave up .*rewards\.1\.url"):
        onetrunk.train(ppo(judge, {"url": stopped}))
    with pytest.raises(UsageError, match="gave up"):
        onetrunk.train(job("sft", saved_model("gpt2"), rewards=[stopped]))
    with scripted(GOOD) as (url, _), pytest.raises(UsageError, match="2 scores for 1 samples"):
        onetrunk.train(ppo({"url": url}))
    for column, cause in [("topic", "'topic', which data.train lacks"), ("references", "no ref")]:
        with serving(columns=[column]) as url, pytest.raises(UsageError, match=cause):
            onetrunk.train(ppo({"url": url}))
    Path("rows.jsonl").write_text('{"prompt": "a"}')
    with pytest.raises(SystemExit, match="2"):
        cli.main(["eval", saved_model("gpt2"), "--data", "rows.jsonl", "--rewards.0.url", stopped])


def test_a_plan_asks_no_server(ppo, stopped, pauses, capsys):
    Path("job.yaml").write_text(json.dumps(ppo({"url": stopped})))
    cli.main(["plan", "job.yaml", "--json"])
    assert json.loads(capsys.readouterr().out)["fits"] and not pauses


@pytest.mark.full
def test_eval_gives_the_figures_of_the_local_model(ppo, capsys):
    def report(*flags):
        capsys.readouterr()
        cli.main(["eval", "run", "--data", "rows.jsonl", "--json", "--rewards.0.name=r", *flags])
        return json.loads(capsys.readouterr().out, parse_float=lambda text: round(float(text), 3))

    entry = {"model": save_judge("judge")}
    onetrunk.train(changed(ppo(entry, steps=1), evaluation={"before_training": False}))
    Path("rows.jsonl").write_text('{"prompt": "a", "completion": " b"}\n' * 3)
    with serving_model(entry) as url:
        remote = report("--rewards.0.url", url)
    assert remote == report() and "win_rate" in str(remote)
