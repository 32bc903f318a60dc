"""Async rewards, rewards that skip samples, and what episodes give to rewards."""

import asyncio
import os
import sys
import threading
from functools import partial

import pytest
import torch
from pydantic import TypeAdapter

from onetrunk import UsageError
from onetrunk.core.coroutines import run_coroutine
from onetrunk.scoring.evaluation.config import EvaluationConfig
from onetrunk.scoring.evaluation.scorers import EvalScorers
from onetrunk.scoring.rewards.config import RewardConfig
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.rewards.scorer import Scorer, summarise_scores
from reading import rows_of

CPU, PATIENCE = torch.device("cpu"), 30
ROWS = [{"prompt": prompt, "completion": "so it is"} for prompt in "abc"]
SAMPLES = Samples(ROWS, ["so it is", "no", "so"], [[7, 8], [7], [7, 8, 9]], 3)


def scorer(*entries, **options):
    configs = TypeAdapter(list[RewardConfig]).validate_python(entries)
    return Scorer(configs, [rows_of(ROWS)], CPU, **options)


def measure(samples, rewards, *metrics):
    entries = EvaluationConfig(metrics=list(metrics)).metrics
    return EvalScorers(entries, rewards, rows_of(ROWS), CPU).measure(samples)


def test_async_rewards_and_metrics_run_together_and_keep_their_loop():
    barrier = asyncio.Barrier(4)  # it belongs to the first loop that waits at it

    async def meet(completions, score=1):
        await asyncio.wait_for(barrier.wait(), PATIENCE)
        return [score] * len(completions)

    class Meeting:
        async def __call__(self, completions):
            return await meet(completions, 4)

    rewards = scorer(meet, partial(meet, score=2), Meeting(), lambda: [8] * 3)

    async def in_a_notebook():
        return measure(SAMPLES, rewards, {"function": meet, "args": {"score": 5}})

    for _ in range(2):
        found = asyncio.run(in_a_notebook())
        assert (found["reward"].value, found["meet"].value) == (15, 5)


def test_one_failure_cancels_the_other_async_rewards():
    cancelled = threading.Event()

    async def hang():
        try:
            await asyncio.sleep(600)
        finally:
            cancelled.set()

    async def short():
        return [1]

    with pytest.raises(UsageError, match="'short' returned 1 scores for 3"):
        scorer(hang, short)(SAMPLES)
    assert cancelled.wait(PATIENCE)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_loop_outlives_an_exit_and_a_fork():
    async def leave():
        sys.exit(3)

    async def leave_in_a_task():
        await asyncio.gather(leave())

    for coroutine in (leave, leave_in_a_task):
        assert run_coroutine(coroutine()).exception(PATIENCE).code == 3
    if not (child := os.fork()):
        status = 1
        try:
            status = run_coroutine(asyncio.sleep(0, 0)).result(PATIENCE)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert run_coroutine(asyncio.sleep(0, "alive")).result(PATIENCE) == "alive"


def test_none_adds_nothing_and_counts_in_no_mean():
    scores = scorer(
        {"function": lambda: [[1, 2], None, None], "name": "a", "weight": 2},
        {"function": lambda: [1, 0, None], "name": "b"},
        {"function": lambda: [None] * 3, "name": "c"},
        {"function": lambda: [3] * 3, "name": "watched", "weight": 0},
    )(SAMPLES)
    assert scores.per_token.tolist() == [[2, 5, 0], [0, 0, 0], [0, 0, 0]]
    assert scores.list_totals() == [7, 0, None] and scores.total[2].isnan()
    means = {"reward": 3.5, "reward/a": 3, "reward/b": 0.5, "reward/watched": 3}
    assert summarise_scores(scores) == means | {"reward_std": 3.5, "unscored": 1 / 3}


EPISODES = SAMPLES._replace(
    transcripts=[[{"role": "tool", "content": text}] for text in "xyz"],
    environments=[threading.Lock() for _ in ROWS],  # which cannot be copied
    earned=[[0.5, 1], [9], None],
    broken=[False, True, False],
)


def test_rewards_read_episodes_but_not_broken_ones():
    seen = {}

    def named(environments, completions):
        assert environments == EPISODES.environments[::2]
        return [turn["content"] == "z" for (turn,) in completions]

    def rest(**columns):
        seen.update(columns)
        return [None, None]

    rewards = scorer(named, rest, "exact_match", has_environment=True, earns=True)
    scores = rewards(EPISODES)
    assert rewards.names == ["named", "rest", "exact_match", "environment"]
    assert seen["prompts"] == ["a", "c"] and seen["environments"] == EPISODES.environments[::2]
    assert "trainer_state" not in seen and not rewards.judges
    assert scores.per_token.tolist() == [[0.5, 2, 0], [0, 0, 0], [0, 0, 1]]
    assert scores.by_name["environment"] == [1.5, None, None]
    assert scores.scored.tolist() == [True, False, True]


def test_evaluation_leaves_broken_episodes_out_of_every_figure():
    def parts(environments):
        return {"each": [1, None], "count": len(environments)}

    rewards = scorer(has_environment=True, earns=True)
    found = measure(EPISODES, rewards, "exact_match", "bleu", parts)
    expected = {"reward": 1.5, "unscored": 2 / 3, "exact_match": 0.5, "parts/count": 2}
    assert {name: found[name].value for name in expected} == expected
    assert found["parts/each"].per_sample == [1, None, None]
    assert found["exact_match"].per_sample == [1, None, 0] and found["bleu"].per_sample[1] is None
    nothing = measure(EPISODES._replace(broken=[True] * 3), rewards, "bleu", parts)
    assert [name for name in nothing if not nothing[name].is_empty] == ["unscored"]


@pytest.mark.parametrize(
    ("entries", "options", "cause"),
    [
        ([lambda environments: ...], {}, "needs 'environments', and this run has none"),
        ([], {}, "at least one"),
        ([{"metric": "length", "name": "environment"}], {"earns": True}, "another name"),
    ],
)
def test_what_needs_or_hides_an_environment_is_refused(entries, options, cause):
    with pytest.raises(UsageError, match=cause):
        scorer(*entries, **options)
