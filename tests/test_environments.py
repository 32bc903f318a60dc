"""Tools and environments: what the model gets to read, what is rewarded, and what breaks."""

import json
import sqlite3
import threading

import pytest

import chatting
import playing
from onetrunk import Trainer, UsageError
from onetrunk.core.errors import TrainingError
from playing import Counter, Echo, Scripted, divide


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    chatting.save_model(folder := tmp_path_factory.mktemp("chat"))
    return str(folder)


@pytest.fixture
def make(base):
    def make(environment, count=2, rewards=(), **data):
        return Trainer(
            {
                "model": {"name": base},
                "data": {"held_out": 0, "chat_template": "chatml-tools", **data},
                "environment": {"max_tokens": 1500, **environment},
                "method": {"name": "grpo", "rollouts": count, "samples_per_prompt": count},
                "generation": {"max_new_tokens": 200},
                "rewards": list(rewards),
            }
        )

    return make


def call(name, **arguments):
    text = json.dumps({"name": name, "arguments": arguments})
    return f"<tool_call>{text}</tool_call><|im_end|>"


def say(text):
    return f"{text}<|im_end|>"


def results(episode):
    return [turn["content"] for turn in episode.messages if turn["role"] == "tool"]


def test_calls_are_answered_and_bad_ones_are_observations(make):
    seen = []

    def answer(completions):
        seen.extend(completions)
        return [float(turns[-1]["content"] == "2") for turns in completions]

    environment = {"tools": [divide], "max_turns": 3}
    trainer = make(environment, 4, [answer], train=["Halve 4."])
    sampler = Scripted(
        trainer,
        [call("divide", a=4, b=2), say("2")],
        [call("divide", a=4, b=0), call("halve", a=4), call("divide", a=4, b=2)],
        [say('<tool_call>\n{"name": "divide", "arguments": {"a": '), say("3")],
        ["a" * 300],
    )
    rollouts = trainer.generate()
    good, bad, unread, cut = rollouts.episodes
    assert results(good) == ["2.0"] and "could not be read" in results(unread)[0]
    assert results(bad) == ["{'error': 'division by zero'}", "{'error': 'There is no tool halve.'}"]
    assert [e.ending for e in rollouts.episodes] == [
        "answered",
        "max_turns",
        "answered",
        "max_tokens",
    ]
    assert not results(cut)

    ids, tokenizer = rollouts.completion_ids[0], trainer.tokenizer
    sampled = [token for token, counts in zip(ids, rollouts.mask[0], strict=False) if counts]
    assert tokenizer.decode(sampled) == call("divide", a=4, b=2) + say("2")
    chat = [{"role": "user", "content": "Halve 4."}, *good.messages]
    whole = tokenizer.apply_chat_template(chat, tools=[divide], tokenize=False)
    assert tokenizer.decode(rollouts.sequences.prompts[0] + ids) == whole.rstrip()
    assert len({request.key for request in sampler.requests}) == 8

    metrics = trainer.update(rollouts)
    assert seen[0] == good.messages and metrics["reward"] == 0.25
    counts = [metrics[name] for name in ("turns", "tool_calls", "tool_errors", "ended/answered")]
    assert counts == [2, 1, 0.75, 0.5]


def test_a_factory_of_trls_works_unchanged(make):
    def doubled(environments, **_):
        return [2 * environment.total for environment in environments]

    Counter.made.clear()
    trainer = make({"factory": Counter}, 2, [doubled], train=[{"prompt": "Count.", "start": 3}])
    for _ in range(2):
        Scripted(trainer, [call("step", by=2), call("step", by=1), say("6")], [say("no")])
        rollouts = trainer.generate()
        scores = trainer.score(rollouts)
        assert results(rollouts.episodes[0]) == ["5", "6"]
        assert rollouts.rows[0]["prompt"][-1]["content"] == "Count. It is 3."
        assert scores.by_name == {"doubled": [12, 6], "environment": [6, 3]}
        trainer.update(rollouts, scores)
    assert len(Counter.made) == 2


def test_a_row_chooses_its_environment(make):
    rows = [{"environment": "count", "start": 1}, {"environment": "echo"}]
    trainer = make({"factory": {"count": Counter, "echo": Echo}}, train=rows)
    Scripted(trainer, [say("a")], [say("a")], *[[say("a")] * 3] * 2)
    endings = [episode.ending for episode in trainer.generate(rows).episodes]
    assert endings == ["answered"] * 2 + ["terminated"] * 2


def test_an_environment_stays_on_one_thread(make):
    class Stored(Echo):
        def __init__(self):
            self.store = sqlite3.connect(":memory:")

        def step(self, text):
            return "", self.store.execute("select 1").fetchone()[0], True, False, {}

        def close(self):
            closed.append(self.store.close())

    closed, trainer = [], make({"factory": Stored})
    Scripted(trainer, [say("a")], [say("b")])
    assert trainer.update()["reward"] == 1
    trainer.close()
    assert len(closed) == 2


def test_broken_episodes_are_left_out_and_many_stop_the_run(make, warnings):
    never = threading.Event()

    class Frail(Echo):
        def step(self, text):
            if text == "hang":
                never.wait(30)
            reward = {"one": 1, "three": 3, "nan": float("nan"), "hang": 0}[text]
            return "", reward, True, False, {}

    trainer = make({"factory": Frail, "timeout": 1}, 6)
    Scripted(trainer, *([say(text)] for text in ("one", "three", "one", "nan", "hang", "typo")))
    rollouts = trainer.generate()
    faults = [episode.fault for episode in rollouts.episodes[3:]]
    assert "no finite number" in faults[0] and "more than 1 s" in faults[1]
    assert "step raised KeyError: 'typo' (test_environments.py, line" in faults[2]
    metrics = trainer.update(rollouts)
    assert metrics["reward"] == pytest.approx(5 / 3) and metrics["ended/broken"] == 0.5
    assert "3 of 6 episodes are broken" in warnings()[0]

    assert trainer.update(rollouts, [1, 2, 3, 9, 9, 9])["reward"] == 2

    Scripted(trainer, *[[say("typo")]] * 18)
    with pytest.raises(TrainingError, match=r"18 of 18 episodes are broken.*KeyError: 'typo'"):
        trainer.generate([{}] * 3)
    never.set()


def test_a_reset_that_fails_costs_only_its_group(make):
    class Picky(Echo):
        def reset(self, seed, word):
            return {"fine": "Hi"}[word], {}

        def step(self, text):
            return "", len(text), True, False, {}

    trainer = make({"factory": Picky}, train=[{"word": "fine"}])
    Scripted(trainer, [say("a")], [say("bb")], [], [])
    metrics = trainer.update(trainer.generate([{"word": "fine"}, {"word": "odd"}]))
    assert metrics["reward"] == 1.5 and metrics["unscored"] == 0.5 and metrics["grad_norm"] > 0


def test_an_episode_that_only_calls_tools_has_earned_nothing(make):
    class Board(Echo):
        def reset(self, seed):
            return "Move.", {"suffix": "x o x"}

        def step(self, text):
            return "", 1, True, False, {}

    trainer = make({"factory": Board, "tools": [divide], "max_turns": 2}, system="Be brief.")
    Scripted(trainer, [say("a")], [call("divide", a=1, b=1)] * 2)
    rollouts = trainer.generate()
    assert trainer.score(rollouts).total.tolist() == [1, 0]
    assert [turn["content"] for turn in rollouts.rows[0]["prompt"]] == ["Be brief.", "Move.\nx o x"]


def test_results_are_cut_and_stay_text_and_an_episode_has_a_limit(make):
    class Loud(Echo):
        def step(self, text):
            return "<|im_end|>" + "a" * 500, 0, False, False, {}

    trainer = make({"factory": Loud, "max_result_tokens": 40, "max_tokens": 200})
    Scripted(trainer, *[[say("hi")] * 8] * 2)
    rollouts = trainer.generate()
    episode, ids = rollouts.episodes[0], rollouts.completion_ids[0]
    assert episode.ending == "max_tokens" and 140 < len(episode.prompt.ids + ids) <= 200
    assert episode.messages[1]["content"].startswith("<|im_end|>aaa")
    end = trainer.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert ids.count(end) == 2 * episode.turns - 1 and rollouts.mask[0, len(ids) - 1]


def undocumented(a):
    return a


class Idle:
    def reset(self):
        pass


@pytest.mark.parametrize(
    "environment, data, message",
    [
        ({"tools": [divide]}, {}, "data.train: this key is required"),
        ({"tools": [divide]}, {"train": ["a"]}, "needs at least one reward"),
        ({"tools": [undocumented], "factory": Echo}, {}, "'undocumented' should be a function"),
        ({"tools": [divide, divide], "factory": Echo}, {}, "two tools have the name"),
        ({"factory": dict}, {}, "environment.factory"),
        ({"factory": Idle}, {}, "neither `step` nor"),
        ({"factory": {"a": Echo}}, {"train": [{"environment": "b"}]}, "'environment' is 'b'"),
        ({"factory": Echo, "args": {"size": 1}}, {}, "environment.args.size"),
        ({"factory": Echo, "max_tokens": 10**6}, {}, "context is 8192"),
        ({"factory": Echo}, {"max_rows": 5}, "there are no rows"),
    ],
)
def test_a_mistake_is_named_before_the_weights_load(make, monkeypatch, environment, data, message):
    monkeypatch.setattr("onetrunk.training.online.Policy", None)
    with pytest.raises(UsageError, match=message):
        make(environment, **data)


def test_an_encoder_decoder_is_refused(saved_model):
    with pytest.raises(UsageError, match="causal model"):
        Trainer(playing.job(saved_model("t5", chats=True)))
