"""Metrics, against the standard packages and against sums done by hand."""

import subprocess
import sys
from decimal import Decimal
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from nltk.corpus.reader import WordNetCorpusReader
from nltk.corpus.util import LazyCorpusLoader
from pydantic import ValidationError
from rouge_score.rouge_scorer import RougeScorer

from measuring import ROWS, build, measure, refusal, score, texts_of
from onetrunk.scoring.metrics import overlap, translation
from onetrunk.scoring.metrics.catalogue import build_metric
from onetrunk.scoring.metrics.config import METRICS, MetricConfig
from onetrunk.scoring.metrics.measurement import Texts
from onetrunk.scoring.metrics.sources import Table

_WORDS = st.sampled_from(["the", "The", "cat", "cats", "running", "runs", "3.5", "“", ",", "\n"])
TEXT = st.lists(_WORDS, max_size=9).map(" ".join)
SOME_ROWS = st.lists(
    st.tuples(TEXT, st.lists(TEXT, min_size=1, max_size=3)), min_size=1, max_size=4
)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_a_name_alone_is_an_entry():
    assert MetricConfig.model_validate("ter") == MetricConfig(metric="ter")
    assert MetricConfig(metric="ter").default_name == "ter"


def test_what_each_metric_needs_and_gives():
    def having(trait, value):
        configs = (MetricConfig.model_construct(metric=name) for name in METRICS)
        return {config.metric for config in configs if getattr(config, trait) == value}

    distinct = {"distinct1", "distinct2", "distinct3", "distinct4"}
    assert having("needs_references", False) == {"length", "repetition", "summac", *distinct}
    assert having("lower_is_better", True) == {"ter", "repetition", "perplexity"}
    assert having("scores_each_sample", False) == {"perplexity", *distinct}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("rougel", "Did you mean 'rougeL'"),
        ("BLEU", "Did you mean 'bleu'"),
        ({"metric": "meteors", "stem": True}, "Did you mean 'meteor'"),
        ({"metric": "bleu", "stem": False}, "not an option of bleu, which takes column, tokenize"),
        ({"metric": "rouge1", "word_order": 0}, "not an option of rouge1"),
        ({"metric": "length", "column": "answer"}, "not an option of length"),
        ({"metric": "perplexity", "column": "answer"}, "not an option of perplexity"),
        ({"metric": "distinct2", "n": 3}, "not an option of distinct2"),
        ({"metric": "summac", "column": "article"}, "not an option of summac, which takes source"),
        ("bleurt", "bleurt needs `model`"),
        ({"metric": "repetition", "n": 0}, "greater than 0"),
        ({"metric": "repetition", "n": True}, "not a switch"),
    ],
)
def test_a_wrong_entry_is_refused(entry, message):
    with pytest.raises(ValidationError, match=message):
        MetricConfig.model_validate(entry)


def test_the_config_imports_no_metric_package():
    loaded = run_python(
        "import sys, onetrunk.scoring.metrics.config; print(*sys.modules)"
    ).stdout.split()
    assert not {"nltk", "sacrebleu", "rouge_score", "bert_score", "torch"} & set(loaded)


@pytest.mark.parametrize("variant", ["rouge1", "rouge2", "rougeL", "rougeLsum"])
@given(rows=SOME_ROWS | st.just(ROWS), stem=st.sampled_from([None, True, False]))
def test_rouge_is_that_of_rouge_score(variant, rows, stem):
    scorer = RougeScorer([variant], use_stemmer=stem is not False)
    expected = [scorer.score_multi(refs, text)[variant].fmeasure for text, refs in rows]
    measured = measure(variant, rows, stem=stem)
    assert measured.per_sample == expected
    assert measured.value == pytest.approx(np.mean(expected))


def test_rouge_by_hand():
    assert score("rouge1", "the cats", "no", "The cat sat.") == pytest.approx(0.8)  # P 1, R 2/3
    assert score("rouge1", "the cats", "The cat sat.", stem=False) == pytest.approx(0.4)


@pytest.mark.parametrize("end", [". ", "! ", '?" ', "\n"])
def test_rouge_lsum_matches_sentences_in_any_order(end):
    completion, reference = f"a b{end}c d", f"c d{end}a b"
    assert score("rougeLsum", completion, reference) == 1
    assert score("rougeL", completion, reference) == 0.5


def test_a_decimal_point_ends_no_sentence():
    assert score("rougeLsum", "a 1.2 b", "2 b a 1") == 0.5


def test_a_reference_without_a_word_is_reported_once(caplog):
    metric, reference = "rouge1", "?!"
    measure(metric, [("1", ["1"])])
    assert not caplog.messages
    assert measure(metric, [(reference, [reference])] * 2).value == 0
    (message,) = caplog.messages
    assert message.startswith("rewards.0: ") and reference in message


@pytest.mark.parametrize(
    ("completion", "reference", "expected"),
    [
        ("Кошка спит.", "кошка ест рыбу", 2 / 5),
        ("żółć", "żółw", 0),
        ("kot żółć", "kot", 2 / 3),
        ("die Grüße", "die Größe", 1 / 2),
        ("Группа поёт", "Группа The Who поёт нам", 4 / 7),
        ("cafe\u0301 noir", "café", 2 / 3),
        ("बिल्ली सोती", "बिल्ली खाती", 1 / 2),
        ("القط نائم", "القط", 2 / 3),
        ("고양이 잔다", "고양이", 2 / 3),
        ("猫が寝る。", "猫が食べる", 2 / 3),
        ("แมวดี", "แมว", 6 / 7),
        ("it\u2019s\u2014fine \u2764\ufe0f", "it's fine", 1),
    ],
)
def test_rouge_scores_every_script(completion, reference, expected):
    assert score("rouge1", completion, reference) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("completion", "reference"),
    [
        ("A naïve résumé", "A naive résumé, in cafés"),
        ("Beyoncé sang in São Paulo", "The crowd of Sao Paulo heard Beyonce"),
        ("It is 5 \u03bcm wide", "The hair is 5 m wide, said José"),
    ],
)
def test_english_with_other_letters_keeps_the_values_of_rouge_score(completion, reference):
    expected = RougeScorer(["rouge1"], use_stemmer=True).score(reference, completion)["rouge1"]
    assert score("rouge1", completion, reference) == expected.fmeasure


def test_the_other_metrics_find_words_without_spaces():
    assert score("rougeLsum", "甲乙。丙丁。", "丙丁。甲乙。") == 1
    assert score("bleu", "今天下雨", "今天下雨了") == pytest.approx(np.exp(1 - 5 / 4))
    assert score("ter", "今天下雪", "今天下雨") == 1 / 4
    assert score("exact_match", "「北京」。", "北京") == 1
    assert score("numeric_match", "答案是-5", "-5") == 1
    assert score("repetition", "好好好好") == 1 / 2
    assert measure("distinct1", [("你好你", [])]).value == 2 / 3


def test_a_run_of_the_first_release_keeps_its_rouge():
    metric = build_metric("key", MetricConfig(metric="rouge1"), "cpu", is_legacy=True)
    assert metric(Texts(["été"], [["t"]], [1])).value == 1


def test_rouge_leaves_logging_alone():
    finished = run_python(
        "import logging\n"
        "from onetrunk.scoring.metrics.overlap import Rouge, Texts\n"
        "Rouge('key', 'rougeL', True)(Texts(['a'], [['a']], [1]))\n"
        "print(logging.root.handlers)"
    )
    assert (finished.stdout, finished.stderr) == ("[]\n", "")


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("bleu", {}),
        ("bleu", {"tokenize": "char"}),
        ("chrf", {}),
        ("chrf", {"word_order": 2}),
        ("ter", {}),
    ],
)
@given(rows=SOME_ROWS | st.just(ROWS))
def test_bleu_chrf_and_ter_are_those_of_sacrebleu(metric, options, rows):
    completions, references, *_ = texts_of(rows)
    of_corpus = getattr(sacrebleu, f"corpus_{metric}")
    of_sentence = getattr(sacrebleu, f"sentence_{metric}")
    corpus = of_corpus(completions, list(zip_longest(*references)), **options)
    sentences = [of_sentence(*row, **options).score / 100 for row in rows]
    measured = measure(metric, rows, **options)
    assert measured.value == pytest.approx(corpus.score / 100)
    assert measured.per_sample == pytest.approx(sentences)


def test_bleu_and_ter_by_hand():
    assert score("bleu", "it rains", "it rains today") == pytest.approx(np.exp(1 - 3 / 2))
    assert score("ter", "c d a b", "a b c d") == 1 / 4  # one shift
    assert score("ter", "a b c d", "a") == 3


@pytest.mark.parametrize("metric", ["rougeL", "bleu", "chrf", "ter", "length", "repetition"])
@given(picks=st.lists(st.integers(0, len(ROWS) - 1), min_size=1, max_size=8))
def test_the_statistics_give_the_value_of_any_resample(metric, picks):
    whole = measure(metric)
    resampled = measure(metric, [ROWS[pick] for pick in picks])
    assert whole.combine(whole.statistics[picks].sum(0)) == pytest.approx(resampled.value)


def test_a_bleu_tokenizer_that_cannot_be_had_is_refused(monkeypatch):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    for name, remedy in [
        ("chars", "sacrebleu has no 'chars'. Did you mean 'char'?"),
        ("ja-mecab", "ja-mecab needs MeCab. Run: pip install 'sacrebleu[ja]'"),
        ("flores200", "flores200 needs a package. Run: pip install sentencepiece"),
    ]:
        with refusal(f"rewards.0.tokenize: {remedy}"):
            build("bleu", tokenize=name)


def test_a_bleu_tokenizers_download_is_announced(monkeypatch, tmp_path, caplog):
    def offline(self, tokenize):
        assert "downloading the flores200 tokenizer" in caplog.text
        raise OSError("no network")

    monkeypatch.setattr(translation, "find_spec", lambda name: object())
    monkeypatch.setattr(translation, "SACREBLEU_DIR", tmp_path)
    monkeypatch.setattr(translation.BLEU, "__init__", offline)
    with refusal("rewards.0.tokenize: cannot load flores200 (no network). Save https://"):
        build("bleu", tokenize="flores200")


@pytest.mark.parametrize(
    ("completion", "references", "expected"),
    [
        # P R / (0.9 P + 0.1 R), less 0.5 (chunks / matches)^3 of itself.
        (" The cat sat", ["no", "the cat sat"], 1 - 0.5 / 27),
        ("cats sat", ["the cat sat down"], 0.5 / 0.95 * (1 - 0.5 / 8)),
        ("a big dog", ["a vast dog"], 1 - 0.5 / 27),
        ("a red dog", ["a vast dog"], 2 / 3 * 0.5),
        ("Go. Stop.", ["go . stop ."], 1 - 0.5 / 64),
        ("", ["a dog"], 0),
    ],
)
def test_meteor_by_hand(completion, references, expected, monkeypatch):
    synset = SimpleNamespace(lemmas=lambda: [SimpleNamespace(name=lambda: "vast")])
    synonyms = SimpleNamespace(synsets=lambda word: [synset] if word == "big" else [])
    monkeypatch.setitem(vars(overlap), "wordnet", synonyms)
    assert score("meteor", completion, *references) == pytest.approx(expected)


def test_meteor_says_how_to_get_wordnet(monkeypatch):
    monkeypatch.setattr("nltk.data.path", [])
    monkeypatch.setitem(vars(overlap), "wordnet", LazyCorpusLoader("wordnet", WordNetCorpusReader))
    with refusal("rewards.0: meteor needs WordNet. Run: python -m nltk.downloader wordnet"):
        build("meteor")


@pytest.mark.parametrize(
    ("completion", "reference", "matches"),
    [
        (" The  Eiffel Tower!", "eiffel tower", True),
        ("U.S.A.", "usa", True),
        ("$1,000.", "1000", True),
        ("COVID-19", "covid19", True),
        ("\N{MINUS SIGN}5", "-5", True),
        ("(A)", "a", True),
        ("in Paris", "Paris", False),
        ("-5", "5", False),
        ("1.5", "15", False),
        ("1,5", "15", False),
        ("1/2", "12", False),
        (".5", "5", False),
        ("", "A", False),
        ("the", "A", False),
        ("", "+", False),
    ],
)
def test_exact_match(completion, reference, matches):
    assert score("exact_match", completion, "another answer", reference) == matches


@pytest.mark.parametrize(
    ("completion", "reference", "matches"),
    [
        ("48 + 24 = 72.", "She sold 48/2 = 24.\n#### 72", True),
        ("It costs $1,234.50", "1234.5", True),
        ("a loss of -$5", "\N{MINUS SIGN}5", True),
        ("pages 10-12", "12", True),
        ("x=-3", "-3.0", True),
        ("1,2,3", "3", True),
        ("about .5", "1/2", True),
        ("so...5", "5", True),
        ("0.00001", "1e-05", True),
        pytest.param("9" * 5000, "9" * 5000, True, id="long"),
        ("72, or else 73", "72", False),
        ("-5", "5", False),
        ("1.5", "15", False),
        ("3/2", "1/2", False),
        ("1/0", "0", False),
        ("10000000000000001", "10000000000000000", False),
        ("", "0", False),
    ],
)
def test_numeric_match(completion, reference, matches):
    assert score("numeric_match", completion, "no number", "999", reference) == matches


@given(st.decimals(-(10**9), 10**9, places=2))
def test_a_number_matches_itself_however_it_is_written(number):
    completion = f"First 7, and so {number:,.3f}."
    assert score("numeric_match", completion, f"#### {number}") == 1
    assert score("numeric_match", completion, f"#### {number + Decimal('0.01')}") == 0


def test_length_is_the_mean_share_of_the_allowed_tokens():
    measured = build("length")(Texts(["a", ""], [], [0.75, 0.25]))
    assert (measured.value, measured.per_sample) == (0.5, [0.75, 0.25])


def test_repetition_and_distinct_by_hand():
    texts = Texts([" a b A b a", "b c", ""], [], [])
    assert build("repetition")(texts).per_sample == pytest.approx([1 / 3, 0, 0])
    assert build("repetition", n=1)(texts).per_sample == pytest.approx([3 / 5, 0, 0])
    distinct = [build(f"distinct{n}")(texts).value for n in (1, 2, 3, 4)]
    assert distinct == pytest.approx([3 / 7, 3 / 5, 2 / 3, 1])
    assert build("distinct2")(Texts([""], [], [])).value == 0


def test_bleu_can_ignore_case():
    assert score("bleu", "The Cat sat", "the cat SAT", lowercase=True) == pytest.approx(1)
    assert score("bleu", "The Cat sat", "the cat SAT") == 0


_WITH_MODELS = {"bertscore", "bleurt", "summac", "perplexity"}


@pytest.mark.parametrize("metric", sorted(set(METRICS) - {"ter", "meteor", "math", *_WITH_MODELS}))
@given(completion=st.text(), reference=st.text())
def test_any_text_scores_between_zero_and_one(metric, completion, reference):
    table = Table([reference], [reference])
    texts = texts_of([(completion, [reference])])._replace(sources=[table])
    assert 0 <= build(metric)(texts).value <= 1 + 1e-12
