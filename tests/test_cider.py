"""CIDEr-D, against pycocoevalcap 1.2 and a sum done by hand."""

import math

import pytest
import torch

import tiny
from jobs import assert_resumes, job
from measuring import build, refusal, texts_of
from onetrunk.scoring.metrics.cider import tokenize
from onetrunk.scoring.rewards.config import MetricRewardConfig
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.rewards.scorer import Scorer
from reading import rows_of

ROWS = [
    (
        "A dog runs across the wet grass.",
        ["A dog runs across the grass.", "The brown dog is running on wet grass in a park."],
    ),
    (
        "The man's bike isn't red, it's blue!",
        ["The man's bike isn't red.", "A man rides a blue bike", "It's a bike."],
    ),
    ("two cats two cats two cats sleep", ["Two cats sleep on a sofa."]),
    (
        "A well-fed dog eats 3.5 kg of food for $20.",
        ["A well-fed dog eats food.", "The food costs $20 for 3.5 kg."],
    ),
    ("", ["A man sleeps."]),
    ("dog", ["A dog.", "dog"]),
]
CORPUS = [references for _, references in ROWS]
# From pycocoevalcap's Cider, after its PTBTokenizer.
COCO = [4.031159046519, 2.904910107465, 1.811469638573, 2.367842669209, 0, 2.482758895930]


def test_cider_is_a_tenth_of_that_of_pycocoevalcap():
    measured = build("cider", CORPUS)(texts_of(ROWS))
    assert [10 * score for score in measured.per_sample] == pytest.approx(COCO, abs=1e-11)
    assert 10 * measured.value == pytest.approx(2.266356726283, abs=1e-11)


def test_cider_by_hand():
    # Of four rows, two have "a" and one has "b": they weigh log 2 and 2 log 2, as does any other.
    metric = build("cider", [["a b"], ["a", "a c"], ["d"], ["e"]])
    unigrams = (1 * 1 + 2 * 2) / (math.hypot(2, 2) * math.hypot(1, 2))  # the second "a" is clipped
    bigrams = (2 * 2) / (math.hypot(2, 2) * 2)
    expected = (unigrams + bigrams) / 4 * math.exp(-1 / 72)
    assert metric(texts_of([("a a b", ["a b"])])).value == pytest.approx(expected)


def test_a_score_does_not_depend_on_its_batch():
    metric = build("cider", CORPUS)
    assert [metric(texts_of([row])).value for row in ROWS] == metric(texts_of(ROWS)).per_sample


def test_words_are_found_in_any_script():
    assert tokenize("Zoë\u2019s 1,000 (猫が)…") == ["zoë", "'s", "1,000", "(", "猫", "が", ")"]


@pytest.mark.parametrize("corpus", [[["a cat"]], [["a cat"], ["A cat."]]])
def test_references_in_which_every_word_would_weigh_nothing_are_refused(corpus):
    with refusal("rewards.0: cider weighs a word by how few rows' references have it"):
        build("cider", corpus)


def test_held_out_rows_do_not_shape_the_reward():
    train = rows_of([{"prompt": "p", "references": references} for references in CORPUS])
    held_out = rows_of([{"prompt": "p", "completion": "a dog runs"}] * 3)
    scorer = Scorer([MetricRewardConfig(metric="cider")], [train, held_out], torch.device("cpu"))
    scores = scorer(Samples(list(train), [text for text, _ in ROWS], [[7]] * len(ROWS), 1))
    assert scores.by_name["cider"] == pytest.approx([score / 10 for score in COCO])


@pytest.mark.full
def test_a_run_on_cider_resumes(saved_model):
    letters = [" ".join(text) for text in ("abcdefghi", "ghijklmno", "mnopqrstu")] * 2
    rows = [{"prompt": p, "references": [r]} for p, r in zip(tiny.PROMPTS, letters, strict=True)]
    config = job(
        "ppo",
        saved_model("gpt2"),
        data={"train": rows, "eval": rows[:2]},
        generation={"max_new_tokens": 30, "stop_ids": []},
        rewards=["cider"],
    )
    assert any(line["reward/cider"] > 0 for line in assert_resumes(config).metrics)
