"""Evaluation during training, the best model, and intervals."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import sacrebleu
from safetensors.torch import load_file
from torch.testing import assert_close

import onetrunk
import plain
import tiny
from driving import perturb
from onetrunk import Trainer, UsageError
from onetrunk.scoring.evaluation import responses
from onetrunk.scoring.evaluation.comparison import difference_interval, interval, win_rate
from onetrunk.scoring.evaluation.result import Best
from onetrunk.scoring.metrics.measurement import Measurement

ROWS = [row | {"references": [row["completion"], "a b c"]} for row in tiny.DEMONSTRATIONS]
ROWS = [*ROWS, ROWS[0]]  # a repeated row counts twice
DATA = {"train": ROWS, "eval": ROWS}


def sizes(completions, prompts):
    return {"each": [len(text) for text in completions], "rows": len(prompts)}


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "generation"),
    [
        pytest.param(family, generation, marks=() if family == in_ci else pytest.mark.full)
        for generation, in_ci in [({}, "gpt2"), ({"temperature": 0}, "gpt2"), ({"beams": 2}, "t5")]
        for family in ("gpt2", "t5")
    ],
)
def test_each_row_counts_once_whatever_the_batch(make_trainer, family, generation, monkeypatch):
    metrics = ["chrf", "distinct1", "length", "perplexity", sizes]
    found = []
    for tokens, chunk in ((4000, 128), (1, 3)):
        monkeypatch.setattr(responses, "_CHUNK", chunk)
        trainer = make_trainer(
            family,
            data=DATA,
            evaluation={"metrics": metrics, "generation": generation},
            memory={"sampling_tokens": tokens, "micro_batch_tokens": tokens},
        )
        perturb(trainer)
        found.append(trainer.evaluate())
    whole, split = found
    assert [sample["prompt"] for sample in split.samples] == [row["prompt"] for row in ROWS]
    assert split.samples == whole.samples
    assert split.metrics == pytest.approx(whole.metrics, rel=1e-4, abs=1e-5)

    texts = [sample["completion"] for sample in whole.samples]
    streams = list(zip(*(row["references"] for row in ROWS), strict=True))
    figures = whole.metrics
    assert figures["eval/chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, streams).score / 100)
    assert figures["eval/sizes/each"] == pytest.approx(np.mean([len(text) for text in texts]))
    assert figures["eval/sizes/rows"] == 7
    assert figures["eval/length"] == pytest.approx(figures["eval/response_tokens"] / 10)
    assert ("eval/kl" in figures) == (not generation)


@pytest.mark.parametrize("generation", [{}, {"temperature": 0}, {"beams": 2}], ids=str)
def test_a_teacher_reads_the_responses_however_they_are_decoded(
    make_trainer, saved_model, generation
):
    method = {"name": "distill", "teacher": tiny.teacher_for(saved_model("gpt2"))}
    trainer = make_trainer(data=DATA, method=method, evaluation={"generation": generation})
    found = trainer.evaluate()
    assert found.metrics["eval/teacher_kl"] > 0
    best = Best(trainer.config.evaluation, ["teacher_kl"])
    for step, value in enumerate([2, 1, 3]):
        best.consider(replace(found, measurements={"teacher_kl": Measurement(value)}), step)
    assert best.step == 1


def test_perplexity_needs_more_than_prompts(make_trainer):
    with pytest.raises(UsageError, match=r"perplexity is of each row's completion, and data\.eval"):
        make_trainer(data={"eval": ["so"]}, evaluation={"metrics": ["perplexity"]})


def test_perplexity_is_of_the_references_tokens(make_trainer, saved_model):
    rows = [{"prompt": "ab", "references": ["cde", "x"]}, {"prompt": "f", "completion": "g"}]
    trainer = make_trainer(data={"eval": rows}, evaluation={"metrics": ["perplexity"]})
    model, nats = plain.load(saved_model("gpt2")), 0
    for prompt, reference in (("ab", "cde"), ("f", "g")):
        response = [*tiny.ids_of(reference), tiny.EOS]
        logits, _ = plain.forward(model, [tiny.BOS, *tiny.ids_of(prompt)], response)
        nats -= plain.chosen(logits.log_softmax(-1), response).sum().item()
    assert trainer.evaluate().metrics["eval/perplexity"] == pytest.approx(math.exp(nats / 6), 1e-4)


def test_metrics_as_rewards_are_higher_when_better(make_trainer):
    trainer = make_trainer(data=DATA, rewards=["chrf", {"metric": "ter", "weight": 2}])
    rollouts = trainer.generate()
    pairs = list(zip(rollouts.completions, (r["references"] for r in rollouts.rows), strict=True))
    chrf = np.array([sacrebleu.sentence_chrf(*pair).score / 100 for pair in pairs])
    ter = np.array([sacrebleu.sentence_ter(*pair).score / 100 for pair in pairs])
    assert chrf.any() and ter.any()
    assert trainer.score(rollouts).total.tolist() == pytest.approx(chrf - 2 * ter, abs=1e-6)


@pytest.mark.parametrize(("best_is", "step"), [("auto", 2), ("lowest", 3)])
def test_the_best_model_is_kept(make_config, best_is, step):
    figures = iter([9, 1, 5, 0, 5])
    evaluation = {"metrics": [{"function": lambda: next(figures), "name": "mine"}], "best": "mine"}
    config = make_config(
        data=DATA, evaluation=evaluation | {"best_is": best_is}, run={"steps": 4, "eval_every": 1}
    )
    best = onetrunk.train(config).dir / "best"
    assert json.loads((best / "evaluation.json").read_text())["step"] == step
    shorter = onetrunk.train(make_config(data={"train": ROWS}, run={"steps": step})).dir / "model"
    assert_close(*(load_file(f / "model.safetensors") for f in (best, shorter)), atol=0, rtol=0)


def test_sft_keeps_the_lowest_loss(make_offline):
    data = {"eval": [{"prompt": "a", "completion": " a qqq"}]}
    config = make_offline(
        "sft", data=data, optimizer={"lr": 2e-2}, run={"steps": 9, "eval_every": 1}
    )
    run = onetrunk.train(config)
    lowest = min(run.metrics, key=lambda line: line["eval/loss"])["step"]
    assert json.loads((run.dir / "best/evaluation.json").read_text())["step"] == lowest < 9


def test_max_rows_are_spread_and_the_first_evaluation_can_be_left_out(make_config):
    evaluation = {"max_rows": 2, "before_training": False}
    run = onetrunk.train(make_config(data={"eval": list("abcdef")}, evaluation=evaluation))
    samples = map(json.loads, (run.dir / "samples.jsonl").read_text().splitlines())
    assert [(s["step"], s["prompt"]) for s in samples if s["split"] == "eval"] == [
        (3, "a"),
        (3, "d"),
    ]


def test_without_an_evaluation_file_a_share_is_held_out_and_never_trained_on(make_trainer):
    prompts = [a + b for a in "abcdefgh" for b in "abcde"]
    trainer = make_trainer(data={"train": prompts}, method={"rollouts": 38})
    held_out = [sample["prompt"] for sample in trainer.evaluate().samples]
    assert len(held_out) == 2
    assert sorted(held_out + [row["prompt"] for row in trainer.generate().rows]) == prompts


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"data": {"train": ["a"]}, "run": {"eval_every": 2}}, r"name other rows in data\.eval"),
        ({"rewards": ["rougeL"]}, r"rewards\.0 cannot use data\.train, row 1: it has no reference"),
        ({"data": {"eval": ["a"]}, "evaluation": {"metrics": ["bleu"]}}, "has no reference"),
        ({"data": DATA, "evaluation": {"best": "rewrd"}}, "Did you mean 'reward'"),
        ({"data": DATA, "evaluation": {"metrics": [{"metric": "ter", "name": "kl"}]}}, "its own"),
    ],
)
def test_a_mistake_shows_before_the_weights_load(make_config, sections, cause, monkeypatch):
    monkeypatch.delattr("onetrunk.model.loading.source.ModelSource.load_as")
    with pytest.raises(UsageError, match=cause):
        Trainer(make_config(**sections))


def test_a_few_rows_are_split_only_if_evaluation_is_asked_for(make_trainer, caplog):
    asking = {"evaluation": {"metrics": ["length"]}}
    assert len(make_trainer(**asking).evaluate().samples) == 1
    for trainer in (make_trainer(), make_trainer(data={"held_out": 0}, **asking)):
        with pytest.raises(UsageError, match="no held-out rows"):
            trainer.evaluate()
    assert "have no effect: evaluation.metrics" in caplog.text


def test_sft_with_generation_settings_alone_gives_samples_to_read(make_offline):
    evaluation = {"generation": {"max_new_tokens": 3}}
    assert (
        len(Trainer(make_offline("sft", data=DATA, evaluation=evaluation)).evaluate().samples) == 7
    )


def test_an_interval_is_the_normal_one_for_a_mean():
    values = np.random.default_rng(0).normal(3, 2, 400)
    reach = 1.96 * values.std() / 20
    expected = (values.mean() - reach, values.mean() + reach)
    assert interval(Measurement.mean(values)) == pytest.approx(expected, abs=0.1 * reach)
    assert interval(Measurement(0.5)) is None


def test_a_difference_is_paired():
    values = np.random.default_rng(0).normal(3, 2, 50)
    found = difference_interval(Measurement.mean(values + 0.01), Measurement.mean(values))
    assert found == pytest.approx((0.01, 0.01))


def test_a_tie_is_half_a_win():
    assert win_rate([2, 1, 1 + 1e-7, 0], [1, 0, 1, 5]).value == 2.5 / 4
