"""BERTScore, against the bert-score package on tiny encoders."""

import string
import sys

import pytest
import torch
from bert_score import BERTScorer
from transformers import AutoConfig, AutoModelForMaskedLM, BertTokenizer, RobertaTokenizer

from measuring import COMPLETIONS, REFERENCES, ROWS, build, measure, refusal, texts_of
from onetrunk.scoring.metrics import bertscore


def save_encoder(folder, family="bert"):
    """Saved as a masked language model, as the real ones are: with a head and without a pooler."""
    letters = string.ascii_lowercase
    if family == "bert":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
        tokens += [f"##{letter}" for letter in letters]
        kind, options = BertTokenizer, {"model_max_length": 64}
    else:
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *letters]
        kind, options = RobertaTokenizer, {"merges": []}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    kind(vocab=vocabulary, **options).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 64}
    config = AutoConfig.for_model(
        family, vocab_size=len(tokens), num_hidden_layers=3, num_attention_heads=2, **sizes
    )
    config.initializer_range = 0.3  # large enough for the layers to differ
    torch.manual_seed(0)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


def packaged_f1(model, layer, **options):
    scorer = BERTScorer(model_type=model, num_layers=layer, device="cpu", **options)
    return scorer.score(COMPLETIONS[:-1], REFERENCES[:-1])[2].tolist()  # it fails on an empty text


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_bertscore_is_that_of_bert_score(bert, layer, caplog):
    measured = measure("bertscore", model=bert, layer=layer)
    assert not caplog.messages
    assert measured.per_sample == pytest.approx([*packaged_f1(bert, layer), 0], abs=1e-5)


def test_bertscore_of_nothing_is_zero(bert, capsys):
    rows = [(" \n", ["a"]), ("\x00", ["a"]), ("a", [""]), ("a b", ["", "a b"])]
    metric = build("bertscore", model=bert, layer=1)
    assert metric(texts_of(rows)).per_sample == pytest.approx([0, 0, 0, 1])
    assert metric(texts_of(rows[:1])).value == 0
    assert "Warning" not in capsys.readouterr().err


def test_roberta_reads_a_space_before_the_first_word(tmp_path):
    tokenizer, _ = bertscore.encoder_source("key", save_encoder(tmp_path, "roberta"), 1)
    assert tokenizer.tokenize("a b") == ["Ġ", "a", "Ġ", "b"]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_bertscore_reads_all_of_a_long_text(family, tmp_path):
    metric, start = build("bertscore", model=save_encoder(tmp_path, family), layer=1), "a b " * 40
    rows = [(start + "c", [start + "c"]), (start + "c", [start + "d"])]
    same, other = metric(texts_of(rows)).per_sample
    assert same == pytest.approx(1) and other < 1 - 1e-4
    assert metric._f1_in_windows("a b c", "b d") == pytest.approx(
        metric._f1(["a b c"], ["b d"])[0], abs=1e-5
    )


def test_bertscore_takes_layer_and_baseline_from_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = save_encoder("bert-base-uncased")
    monkeypatch.setitem(sys.modules["bert_score.utils"].model2layers, name, 2)
    measured = measure("bertscore", ROWS[:-1], model=tmp_path / name, rescale=True)
    expected = packaged_f1(name, 2, lang="en", rescale_with_baseline=True)
    assert measured.per_sample == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "rewards.0.layer: bert-score has no default"),
        ({"layer": 4}, "rewards.0.layer: "),
        ({"layer": 1, "rescale": True}, "rewards.0.rescale: bert-score has no English baseline"),
    ],
)
def test_what_bertscore_cannot_do_is_refused(bert, options, message):
    with refusal(message):
        build("bertscore", model=bert, **options)


def test_an_encoder_with_missing_weights_is_refused(tmp_path):
    model = save_encoder(tmp_path)
    AutoConfig.from_pretrained(model, num_hidden_layers=4).save_pretrained(model)
    with refusal(f"rewards.0.model: {model!r} has no weights for encoder.layer.3"):
        build("bertscore", model=model, layer=4)


def test_bertscore_says_what_to_install(monkeypatch):
    monkeypatch.setattr("onetrunk.core.versions.installed_version", lambda _name: None)
    with refusal("rewards.0: bertscore needs bert-score>=0.3.13, but it is not installed"):
        build("bertscore")


def test_a_models_download_is_announced_before_it_starts(bert, monkeypatch, caplog):
    def offline(name, **options):
        raise OSError("no network")

    tokenizer, config = bertscore.encoder_source("key", bert, 1)
    monkeypatch.setattr(AutoConfig, "from_pretrained", lambda name, **_: config)
    monkeypatch.setattr(
        "onetrunk.model.loading.hub.AutoTokenizer.from_pretrained", lambda name, **_: tokenizer
    )
    monkeypatch.setattr(bertscore.AutoModel, "from_pretrained", offline)
    with refusal("rewards.0.model: cannot load 'someone/encoder'"):
        build("bertscore", model="someone/encoder", layer=1)
    assert caplog.messages == ["rewards.0: downloading someone/encoder for BERTScore."]
