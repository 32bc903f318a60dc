"""The reward server: its scores, its refusals and its batches."""

import datetime
import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from threading import Event

import httpx2
import pytest
from pydantic import TypeAdapter
from torch.testing import assert_close

import onetrunk
from jobs import job
from onetrunk import UsageError
from onetrunk.scoring.rewards.config import RewardConfig
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.server.batching import Batcher
from reading import chat, loaded_scorer
from servers import PATIENCE, lengths, save_judge, serving, serving_model, wait_until

TEXTS = [
    {"prompt": "a long prompt", "topic": "cats", "completion": " so"},
    {"prompt": "so" * 70, "topic": datetime.date(2020, 1, 2), "references": [" no", " yes"]},
    {"prompt": "", "topic": ("a", math.nan), "completion": " it is"},
]
CHATS = [row | {"prompt": chat("hi", "so", "why")[: at + 1]} for at, row in enumerate(TEXTS)]


def scores(entry, rows):
    scorer = loaded_scorer(TypeAdapter(list[RewardConfig]).validate_python([entry]), rows, 1000)
    return scorer(Samples(rows, [" x", " y and \u00e9", ""], [[7]] * 3, 1)).total


def ask(url, route="score", **request):
    method = "POST" if route == "score" else "GET"
    return httpx2.request(method, f"{url}/{route}", trust_env=False, timeout=PATIENCE, **request)


def body(*completions, **fields):
    return {"samples": [{"prompt": "a", "completion": text, **fields} for text in completions]}


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        pytest.param(
            rows, options, marks=() if rows is in_ci else pytest.mark.full, id=f"{name}-{options}"
        )
        for options, in_ci in [
            ({}, CHATS),
            ({"label": "good"}, TEXTS),
            ({"template": "{topic}: {prompt}{completion}."}, TEXTS),
            ({"subtract_reference": True}, TEXTS),
            ({"precision": "bf16"}, CHATS),
        ]
        for name, rows in [("texts", TEXTS), ("chats", CHATS)]
    ],
)
def test_scores_equal_those_of_the_local_model(rows, options):
    labels = ["bad", "good"] if "label" in options else ["score"]
    entry = {"model": save_judge("judge", labels), **options}
    with serving_model(entry) as url:
        remote = scores({"url": url}, rows)
    assert_close(remote, scores(entry, rows))
    assert len(set(remote.tolist())) == len(rows)


def test_a_run_folder_reads_text_as_in_its_training(saved_model):
    data = {"template": "{prompt}?{completion}", "max_prompt_tokens": 12}
    onetrunk.train(job("reward", saved_model("gpt2"), "lora", data=data, run={"steps": 1}))
    with serving_model({"model": "run"}) as url:
        assert_close(scores({"url": url}, CHATS), scores({"model": "run"}, CHATS))


def test_the_routes_are_as_the_manual_shows_them():
    with serving(columns=["topic"], limit=500) as url:
        assert ask(url, "health").json() == {"max_request_bytes": 500, "columns": ["topic"]}
        assert ask(url, json=body("ab", "", columns={"topic": 1})).json() == {"scores": [2, 0]}
        assert ask(url, json=body()).json() == {"scores": []}


def test_bad_input_is_refused_with_its_cause():
    columns = {"topic": "a", "references": ["b"]}
    mistakes = [
        (b"{", 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        ([], 422, "a list of 'samples'"),
        (body() | {"label": 1}, 422, "Unknown key 'label'"),
        ({"samples": ["a"]}, 422, "samples.0: should be an object"),
        (body("a", colums={}), 422, "Did you mean 'columns'"),
        (body("a", None, columns=columns), 422, "samples.1: 'completion' should be text"),
        (body("a", prompt=[{"role": "user"}]), 422, "'prompt' should be text, or a list"),
        (body("a", columns=[]), 422, "'columns' should be an object"),
        (body("a", columns=columns | {"topic": None}), 422, "the column 'topic'"),
        (body("a", columns=columns | {"references": []}), 422, "'references' should hold"),
        (body("\ud800", columns=columns), 422, "surrogate"),
    ]
    entry = {"template": "{topic}{completion}", "subtract_reference": True}
    with serving_model({"model": save_judge("judge"), **entry}) as url:
        for sent, status, cause in mistakes:
            answer = ask(url, content=sent if isinstance(sent, bytes) else json.dumps(sent))
            assert answer.status_code == status and cause in answer.json()["detail"], cause
        assert ask(url, json=body("a", columns=columns)).is_success


def test_a_score_that_is_not_finite_is_no_answer():
    with serving(lambda _: [1.0, math.nan]) as url:
        answer = ask(url, json=body("a", "b"))
    assert answer.status_code == 422 and "samples.1: the model's score is nan" in answer.text


def test_scores_need_the_token_and_health_does_not():
    with serving(token="secret") as url:
        for given in (b"", b"Bearer secre", b"Bearer secrets", b"Basic secret", b"Bearer \xe9"):
            answer = ask(url, json=body("a"), headers={"Authorization": given} if given else {})
            assert answer.status_code == 401 and "secret" not in answer.text
        assert ask(url, json=body("a"), headers={"Authorization": "bearer secret"}).is_success
        assert ask(url, "health").is_success


@pytest.mark.parametrize("is_chunked", [False, True])
def test_the_size_limit_holds_to_the_byte(is_chunked):
    with serving(limit=200) as url:
        for size, status in [(200, 200), (201, 413), (3_000_000, 413)]:
            content = json.dumps(body("a")).ljust(size).encode()
            chunks = iter([content[:150], content[150:]])
            assert ask(url, content=chunks if is_chunked else content).status_code == status


class Busy:
    """A model that stays in its first batch until it is released."""

    def __init__(self, monkeypatch):
        self.batches, self.submitted, self.released = [], [], Event()
        submit = Batcher.submit

        def noting(batcher, samples):
            self.submitted.append(future := submit(batcher, samples))
            return future

        monkeypatch.setattr(Batcher, "submit", noting)

    def __call__(self, samples):
        self.batches.append(texts := [sample.completion for sample in samples])
        self.released.wait(PATIENCE)
        if "refused" in texts:
            raise UsageError("no such text")
        if "crash" in texts or "huge" in texts:
            raise RuntimeError("out of memory" if "huge" in texts else "a bug")
        return lengths(samples)

    def queue(self, pool, url, *requests):
        """Behind a first request, in this order."""
        answers = []
        for texts in (["first"], *requests):
            answers.append(pool.submit(ask, url, json=body(*texts)))
            wait_until(lambda: self.batches and len(self.submitted) == len(answers))
        return answers[1:]


@pytest.fixture
def busy(monkeypatch):
    model = Busy(monkeypatch)
    with serving(model) as url, ThreadPoolExecutor(8) as pool:
        yield model, url, pool
        model.released.set()


def test_waiting_requests_are_scored_together_and_health_answers_meanwhile(busy):
    model, url, pool = busy
    answers = model.queue(pool, url, ["a", "bb"], ["ccc"], ["dddd", ""])
    assert ask(url, "health").is_success and model.batches == [["first"]]
    model.released.set()
    assert [answer.result().json()["scores"] for answer in answers] == [[1, 2], [3], [4, 0]]
    assert model.batches == [["first"], ["a", "bb", "ccc", "dddd", ""]]


def test_a_bad_request_does_not_fail_its_batch(busy):
    model, url, pool = busy
    answers = model.queue(pool, url, ["a"], ["refused"], ["crash"], ["huge"], ["bb"])
    model.released.set()
    assert [answer.result().status_code for answer in answers] == [200, 422, 500, 503, 200]
    assert answers[-1].result().json() == {"scores": [2]}


def test_batches_and_the_queue_are_bounded(busy, monkeypatch):
    monkeypatch.setattr("onetrunk.scoring.server.batching.MOST_SAMPLES", 2)
    monkeypatch.setattr("onetrunk.scoring.server.batching._MOST_WAITING", 3)
    model, url, pool = busy
    answers = model.queue(pool, url, ["a"], ["b"], ["c"])
    assert ask(url, json=body("d")).status_code == 429
    model.released.set()
    assert all(answer.result().is_success for answer in answers)
    assert model.batches[1:] == [["a", "b"], ["c"]]


def test_a_request_whose_client_has_left_is_not_scored(busy):
    model, url, pool = busy
    model.queue(pool, url)
    with closing(HTTPConnection(url.removeprefix("http://"))) as client:
        client.request("POST", "/score", json.dumps(body("left")))
        wait_until(lambda: len(model.submitted) == 2)
    wait_until(lambda: model.submitted[-1].cancelled())
    model.released.set()
    assert ask(url, json=body("a")).is_success and model.batches == [["first"], ["a"]]
