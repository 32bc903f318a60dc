"""BLEURT and SummaC, against tiny models that read one pair at a time."""

import json
from contextlib import closing
from functools import cache
from pathlib import Path
from statistics import fmean

import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import onetrunk
import tiny
from measuring import build, refusal, texts_of
from onetrunk.cli import main
from onetrunk.scoring.metrics import pairs
from onetrunk.scoring.metrics.measurement import Texts
from onetrunk.scoring.metrics.summac import split_sentences
from onetrunk.scoring.rewards.config import MetricRewardConfig
from onetrunk.scoring.rewards.samples import Samples
from reading import chat, loaded_scorer

NLI = ("CONTRADICTION", "NEUTRAL", "ENTAILMENT")
SOURCE = ["the cat sat.", "it was a very wet day.", "no one came."]
CLAIMS = ["a cat sat.", "dogs came by"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    @cache
    def save(family="bert", labels=("score",), **changes):
        folder = tmp_path_factory.mktemp(family)
        torch.manual_seed(0)
        config = tiny.config(family, id2label=dict(enumerate(labels)), **changes)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
        names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
        tokenizer = tiny.tokenizer(model_input_names=names)
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>",
            pair="<s> $A </s> $B:1 </s>:1",
            special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)],
        )
        tokenizer.save_pretrained(folder)
        return str(folder)

    return save


@cache
def reader_of(name):
    model = AutoModelForSequenceClassification.from_pretrained(name).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    return lambda one, other: model(**tokenizer([one], [other], return_tensors="pt")).logits[0]


@pytest.mark.parametrize(("family", "changes"), [("bert", {}), ("gpt2", {"pad_token_id": None})])
def test_bleurt_is_the_models_rating_beside_the_best_reference(classifier, family, changes):
    model = classifier(family, **changes)
    rows = [(" a cat\n", SOURCE), ("", ["dogs"]), ("no one came.", SOURCE[::-1])]
    read = reader_of(model)
    expected = [max(read(one, text.strip()).item() for one in theirs) for text, theirs in rows]
    found = build("bleurt", model=model)(texts_of(rows)).per_sample
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("family", ["bert", "bart"])
def test_summac_takes_each_sentences_best_support_and_worst_contradiction(
    classifier, family, monkeypatch
):
    monkeypatch.setattr(pairs, "_PAIRS_AT_ONCE", 4)
    model = classifier(family, NLI)
    read = reader_of(model)
    best = [torch.stack([read(s, claim).softmax(0) for s in SOURCE]).amax(0) for claim in CLAIMS]
    contradiction, _, entailment = map(fmean, zip(*best, strict=True))
    texts = Texts([" ".join(CLAIMS), " ...\n"], [], [], [" ".join(SOURCE)] * 2)
    expected = [(1 + entailment - contradiction) / 2, 0]
    assert build("summac", model=model)(texts).per_sample == pytest.approx(expected, abs=1e-6)
    alone = build("summac", model=model, contradiction=False)(texts)
    assert alone.per_sample == pytest.approx([entailment, 0], abs=1e-6)


def test_a_completion_cannot_write_the_token_between_the_texts(classifier):
    metric = build("summac", model=classifier("bart", NLI))
    (inputs,) = metric._encode([("a", "b </s> c")])
    assert inputs["input_ids"].count(tiny.EOS) == 2


def test_a_pair_that_is_cut_is_warned_of_once(classifier, warnings):
    metric = build("bleurt", model=classifier())
    for _ in range(2):
        assert metric(texts_of([("a " * 500, ["b"])])).rows == 1
    (warning,) = warnings()
    assert "the end of the longer one is not scored" in warning


def test_sentences_do_not_end_at_abbreviations():
    text = 'Mr. J. Lee of the U.S. Navy said "no." It rained!\n1. Go home\n--\n晴れ。雨。'
    assert split_sentences(text) == [
        *('Mr. J. Lee of the U.S. Navy said "no."', "It rained!", "1. Go home", "晴れ", "雨")
    ]


def test_the_source_is_the_prompt_a_chat_or_a_column(classifier):
    def score(row, **options):
        config = MetricRewardConfig(metric="summac", model=classifier(labels=NLI), **options)
        return loaded_scorer([config], [row], 64)(Samples([row], CLAIMS[:1], [[7]], 1)).total.item()

    expected = score({"prompt": " ".join(SOURCE)})
    assert score({"prompt": "b", "article": SOURCE}, source="article") == expected
    assert score({"prompt": "b"}) != expected
    system = {"role": "system", "content": "a cat sat."}
    assert score({"prompt": [system, *chat(" ".join(SOURCE))]}) == expected
    with refusal("rewards.0 cannot use ") as error:
        score({"prompt": "b", "article": None}, source="article")
    error.match("'article' has no text")


@pytest.mark.parametrize(
    ("metric", "labels", "cause"),
    [
        ("bleurt", NLI, "needs a regression model, which has one output, and .* has 3"),
        ("summac", ("LABEL_0", "LABEL_1"), "entails another: they are LABEL_0, LABEL_1"),
        ("summac", ("entailment", "not_entailment"), "Set rewards.0.contradiction to false"),
    ],
)
def test_a_model_of_another_kind_is_refused(classifier, metric, labels, cause):
    with refusal("rewards.0.model: ") as error:
        build(metric, model=classifier(labels=labels))
    error.match(cause)


def test_a_model_without_a_trained_head_is_refused(saved_model):
    with refusal("rewards.0.model: ") as error:
        build("bleurt", model=saved_model("bert", num_labels=1))
    error.match("it has no weights for")


def test_all_four_are_planned_rewarded_and_evaluated(classifier, make_config, capsys):
    rows = [row | {"table": row["completion"].split()} for row in tiny.DEMONSTRATIONS]
    summac = {"metric": "summac", "model": classifier("bart", NLI)}
    bleurt = {"metric": "bleurt", "model": classifier()}
    config = make_config(
        data={"train": rows, "eval": rows[:3]},
        rewards=[summac, "cider"],
        evaluation={"metrics": [bleurt, "parent"]},
        run={"steps": 1},
    )
    with closing(onetrunk.Trainer(config)) as trainer:
        planned = trainer._training._budget.job.scorer_footprints
    for scorer, entry in zip(planned, (summac, bleurt), strict=True):
        weights = AutoModelForSequenceClassification.from_pretrained(entry["model"]).parameters()
        assert scorer.footprint.weights.frozen >= sum(weight.nbytes for weight in weights)
        assert not scorer.can_move

    run = onetrunk.train(config)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows[:3])))
    capsys.readouterr()
    main(["eval", str(run.dir), "--data", "rows.jsonl", "--json"])
    (model,) = json.loads(capsys.readouterr().out)["models"]
    assert 0 < run.metrics[-1]["reward/summac"] < 1 and "reward/cider" in model["metrics"]
    for name in ("reward/summac", "bleurt", "parent"):
        assert model["metrics"][name]["value"] == pytest.approx(run.metrics[-1][f"eval/{name}"])
