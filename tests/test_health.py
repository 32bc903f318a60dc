"""Trends that a run points out, on made-up series with noise, and across a resume."""

import math
import random

import pytest

import onetrunk
from onetrunk.methods.ppo import PPOConfig
from onetrunk.methods.trpo import TRPOConfig
from onetrunk.sampling.config import GenerationConfig
from onetrunk.scoring.evaluation.comparison import check_against_length
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.scoring.metrics.measurement import Measurement
from onetrunk.training.health import Health
from onetrunk.training.trends import Collapse, Runaway

LIMIT, SEEDS = 10, range(20)


def noisy(curve, steps, noise, seed):
    draws = random.Random(seed)
    return [curve(step) * math.exp(draws.gauss(0, noise)) for step in range(1, steps + 1)]


def first_alarm(watch, series):
    return next((step for step, value in enumerate(series, 1) if watch(value)), None)


def runaway_alarms(curve, steps, noise):
    def alarm(series):
        runaway = Runaway()
        return first_alarm(lambda value: runaway.watch(value, LIMIT), series)

    return [alarm(noisy(curve, steps, noise, seed)) for seed in SEEDS]


@pytest.mark.parametrize("noise", [0, 0.1, 0.3])
@pytest.mark.parametrize(
    "curve",
    [
        pytest.param(lambda step: 30, id="flat"),
        pytest.param(lambda step: 20 * (1 - math.exp(-step / 8)), id="levelling off"),
        pytest.param(lambda step: 12 if step < 30 else 35, id="a jump"),
        pytest.param(lambda step: 12 if step % 25 else 300, id="spikes"),
        pytest.param(lambda step: step / 15, id="rising below the limit"),
    ],
)
def test_a_plateau_is_no_runaway(curve, noise):
    assert set(runaway_alarms(curve, 120, noise)) == {None}


def test_a_ramp_may_count_as_one_only_until_its_end_shows():
    alarms = list(filter(None, runaway_alarms(lambda step: min(2 * step, 24), 120, 0.1)))
    assert len(alarms) <= 2 and all(step <= 12 + 4 for step in alarms)


@pytest.mark.parametrize("noise", [0, 0.1, 0.3])
@pytest.mark.parametrize(
    ("curve", "steps"),
    [
        pytest.param(lambda step: step, 110, id="steady"),
        pytest.param(lambda step: step / 8, 400, id="slow"),
        pytest.param(lambda step: 2 * 1.1**step, 60, id="exponential"),
        pytest.param(lambda step: 15 * 1.08 ** max(step - 60, 0), 120, id="after a plateau"),
    ],
)
def test_a_lasting_rise_is_a_runaway(curve, steps, noise):
    assert runaway_alarms(curve, steps, noise).count(None) <= (2 if noise == 0.3 else 0)


@pytest.mark.parametrize(
    ("curve", "collapses"),
    [
        (lambda step: 0.05 + 1.5 * 0.9**step, True),
        (lambda step: 0.4 if step < 30 else 0.03, True),
        (lambda step: 0.1, False),  # as sure of itself from the start
        (lambda step: 0.8 + 4 * 0.9**step, False),  # far down, and still varied
        (lambda step: 0.3 + 0.2 * 0.9**step, False),
        (lambda step: 1 if step % 20 else 0.01, False),
    ],
)
def test_entropy_collapses_when_it_is_low_and_has_fallen_far(curve, collapses):
    alarms = [first_alarm(Collapse().watch, noisy(curve, 60, 0.15, seed)) for seed in SEEDS]
    assert {alarm is not None for alarm in alarms} == {collapses}


def lines_of(**series):
    usual = {"reward": 0, "reward_std": 1, "truncated": 0, "response_tokens": LIMIT}
    steps = enumerate(zip(*series.values(), strict=True), 1)
    return [usual | {"step": step} | dict(zip(series, own, strict=True)) for step, own in steps]


@pytest.mark.parametrize("resumed_at", [0, 5, 18])
def test_each_trend_is_said_once_wherever_the_run_is_resumed(warnings, resumed_at):
    lines = lines_of(kl=[4 * 1.12**step for step in range(20)], entropy=[2.0] * 5 + [0.1] * 15)
    for start, end in ((0, resumed_at), (resumed_at, None)):
        health = Health(PPOConfig(name="ppo"), GenerationConfig())
        health.recall(lines[:start])
        for line in lines[start:end]:
            health.watch(line, [])
    collapse, runaway = warnings()
    assert collapse.startswith("Step 8: entropy has collapsed, from 2.00 to 0.10 nats a token")
    assert runaway.startswith("Step 20: KL is running away: it has risen from 11.1 to 30.8 nats")


@pytest.mark.parametrize(
    ("kl", "said"),
    [
        ([30] * 30, []),
        ([0] + [90] * 30, ["Step 4: the policy is far from its reference, at 90"]),
        ([0, 50, 100, 200], ["Step 4: KL is running away: it has risen from 50 to 200"]),
    ],
)
def test_a_huge_kl_is_pointed_out_at_once_as_what_it_is(warnings, kl, said):
    health = Health(PPOConfig(name="ppo"), GenerationConfig())
    for line in lines_of(kl=kl):
        health.watch(line, [])
    assert [line.partition(" nats")[0] for line in warnings()] == said


@pytest.mark.parametrize(
    ("spreads", "steps"), [([0], [1]), ([1, 0, 0, 1], []), ([1, 0, 0, 0], [4])]
)
def test_a_step_in_which_all_succeed_is_no_fault_of_the_reward(warnings, spreads, steps):
    health = Health(PPOConfig(name="ppo"), GenerationConfig())
    for line in lines_of(reward_std=spreads):
        health.watch(line, [{"reward": 0}] * 2)
    assert [line.partition(": every rollout")[0] for line in warnings()] == [
        f"Step {step}" for step in steps
    ]


def test_a_resumed_run_remembers_its_entropy(make_config, warnings, monkeypatch):
    monkeypatch.setattr("onetrunk.training.trends._ENTROPY_STEPS", 1)
    onetrunk.train(make_config(run={"dir": "run", "steps": 1}))
    monkeypatch.setattr("onetrunk.training.online.masked_mean", lambda values, _: values.sum() * 0)
    onetrunk.train(make_config(run={"dir": "run", "steps": 2}), resume=True)
    assert sum("Step 2: entropy has collapsed" in line for line in warnings()) == 1


@pytest.mark.parametrize(("right", "is_said"), [(50, True), (60, True), (62, True), (75, False)])
def test_a_reward_model_has_to_beat_length_by_more_than_chance(right, is_said):
    figures = {
        name: Measurement.mean([1] * count + [0] * (100 - count))
        for name, count in (("accuracy", right), ("length_accuracy", 60))
    }
    doubt = check_against_length(Evaluation(figures, [], 100))
    assert (doubt is not None) == is_said
    assert not doubt or f"its accuracy is {right / 100:.3f}, and that of length 0.600" in doubt


def test_a_run_says_so_of_its_reward_model(make_offline, warnings, capsys):
    pairs = [{"prompt": "a", "chosen": " long one", "rejected": f" {c}"} for c in "bcd"]
    onetrunk.train(make_offline("reward", data={"eval": pairs}))
    assert sum("The reward model is no better than length alone" in w for w in warnings()) == 1
    assert "Nothing is decoded" in capsys.readouterr().out


def test_steps_whose_responses_are_all_masked_stop_the_run():
    health = Health(PPOConfig(name="ppo", mask_unfinished=True), GenerationConfig())
    for line in lines_of(truncated=[1, 1, 1, 1, 0.9, 1, 1, 1, 1, 1]):
        health.require_lessons()
        health.watch(line, [])
    with pytest.raises(onetrunk.TrainingError, match=r"cut off in 5 steps.*mask_unfinished"):
        health.require_lessons()


def test_a_line_search_that_keeps_failing_is_pointed_out(warnings):
    health = Health(TRPOConfig(name="trpo"), GenerationConfig())
    for line in lines_of(step_share=[0, 0, 1, 0, 0, 0, 0, 0, 0]):
        health.watch(line, [])
    assert [line.partition(" has")[0] for line in warnings()] == ["Step 8: the line search"]
