"""Several samples a row, and pass@k."""

import math
from itertools import combinations, product
from statistics import fmean

import numpy as np
import pytest

import tiny
from driving import budget
from onetrunk import Trainer, UsageError
from onetrunk.scoring.evaluation import responses
from onetrunk.scoring.evaluation.comparison import interval
from onetrunk.scoring.evaluation.config import EvaluationConfig
from onetrunk.scoring.evaluation.repeats import Passing, by_row, pass_at, repeat
from onetrunk.scoring.evaluation.result import Best
from onetrunk.scoring.metrics.measurement import Measurement


def has_a(completions):
    return ["a" in text for text in completions]


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    assert pass_at(2, 4, 1) == 0.5
    for passed, k in product(range(6), range(1, 6)):
        subsets = combinations([True] * passed + [False] * (5 - passed), k)
        assert pass_at(k, 5, passed) == pytest.approx(fmean(map(any, subsets)))


def test_pass_at_k_has_no_bias():
    chances = (math.comb(6, passed) * 0.2**passed * 0.8 ** (6 - passed) for passed in range(7))
    expected = sum(chance * pass_at(3, 6, passed) for passed, chance in enumerate(chances))
    assert expected == pytest.approx(1 - 0.8**3)


def passes(scores, **keys):
    found = {name: Measurement.mean(own) for name, own in scores.items()}
    measured = Passing(EvaluationConfig(**keys), list(scores)).measure(found)
    return {name: own.value for name, own in measured.items()}


def test_the_first_reward_decides_and_not_the_sum():
    scores = {"reward": [2] * 6, "reward/right": [1, 0, 0, 0, 0, 0], "reward/format": [1] * 6}
    expected = {"pass@1/right": 1 / 6, "pass@2/right": 1 / 3, "pass@3/right": 1 / 2}
    assert passes(scores, samples=3) == pytest.approx(expected)
    assert passes(scores, samples=2, pass_by="reward", pass_score=2)["pass@1/reward"] == 1
    assert passes(scores) == {}


def test_what_passes():
    rounded = float(np.float32(0.7))
    assert passes({"f": [rounded, 0.69]}, pass_score=0.7) == {"pass@1/f": 0.5}
    assert passes({"ter": [0, 0.1, 0.5, 2]}, metrics=["ter"], pass_score=0.5) == {
        "pass@1/ter": 0.75
    }
    # A row counts if it has k scores.
    assert passes({"f": [1, None, 0, 0]}, samples=2) == {"pass@1/f": 0.5, "pass@2/f": 0}


def test_copies_of_a_row_do_not_narrow_its_interval():
    values = np.random.default_rng(0).normal(size=30).tolist()
    joined = by_row(Measurement.mean(repeat(values, 8)), 8)
    assert joined.per_sample == pytest.approx(values)
    assert interval(joined) == pytest.approx(interval(Measurement.mean(values)))


def test_an_evaluation_draws_each_rows_samples_and_plans_for_them(make_trainer, monkeypatch):
    found, keys = [], {"samples": 3, "best": "pass@2"}
    for chunk, at_once in ((128, 18), (7, 6)):
        monkeypatch.setattr(responses, "_CHUNK", chunk)
        trainer = make_trainer(data={"eval": tiny.PROMPTS}, rewards=[has_a], evaluation=keys)
        texts = budget(trainer).job.held_out_responses.texts
        assert (texts.rows, texts.samples) == (at_once, 3)
        found.append(trainer.evaluate())
    whole, split = found
    assert whole.samples == split.samples
    assert [(s["prompt"], s["draw"]) for s in whole.samples] == [*product(tiny.PROMPTS, range(3))]
    assert len({sample["completion"] for sample in whole.samples[:3]}) == 3
    scores = np.array([sample["reward"] for sample in whole.samples]).reshape(-1, 3)
    assert 0 < whole.metrics["eval/pass@1/has_a"] == pytest.approx(scores.mean())
    assert whole.metrics["eval/pass@3/has_a"] == pytest.approx(scores.any(1).mean())
    assert {own.rows for own in whole.measurements.values()} == {whole.rows} == {6}
    best = Best(trainer.config.evaluation, ["reward"])
    assert best.figure(whole) == whole.metrics["eval/pass@2/has_a"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"samples": 4, "generation": {"temperature": 0}}, "all 4 would be the same"),
        ({"samples": 4, "generation": {"beams": 2}}, "all 4 would be the same"),
        ({"pass_by": "reward/vowles"}, "Did you mean 'reward/vowels'"),
        ({"samples": 4, "best": "pass@3"}, "gives no 'pass@3'"),
    ],
)
def test_a_mistake_shows_before_the_weights_load(make_config, keys, cause, monkeypatch):
    monkeypatch.delattr("onetrunk.model.loading.source.ModelSource.load_as")
    with pytest.raises(UsageError, match=cause):
        Trainer(make_config(evaluation=keys))
