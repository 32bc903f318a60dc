"""Config files and flags as people write them."""

from functools import reduce
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from onetrunk import UsageError
from onetrunk.config.load import load_config

CLEAN = """\
model:
  name: some/model
data: {train: rows.jsonl, template: "Résumé\xa0: {prompt}"}
method:
  name: ppo
generation:
  stop:
    - |
      name:\xa0kept
rewards:
  - model: some/judge
"""
START = "model: {name: a}\nmethod: {name: sft}\n"
WORDS = ["NA", "007", "no", "Off", "true", "1:30", "2024-01-02", "1e5", "1.10", "0x1F", "1_0", "="]


def loaded(content, *flags):
    Path("a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config("a.yaml", flags)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
def test_encodings_and_line_ends(encoding):
    assert loaded(CLEAN.replace("\n", "\r\n").encode(encoding)) == loaded(CLEAN)


def test_another_encoding_is_refused_with_its_line():
    with pytest.raises(UsageError, match="line 3: not UTF-8 text"):
        loaded(CLEAN.encode("cp1252"))


@pytest.mark.parametrize(
    ("plain", "pasted"),
    [
        ("name: ", "name:\xa0"),
        ("name: ppo", "name\xa0: ppo"),
        ("\n  name", "\n\xa0\xa0name"),
        ("model:\n", "model:\xa0\n\xa0\n"),
        ("- model: ", "-\xa0model:\xa0"),
        ("{train: ", "{train:\xa0"),
    ],
)
def test_no_break_spaces_count_only_within_text(plain, pasted):
    config = loaded(CLEAN.replace(plain, pasted))
    assert config == loaded(CLEAN)
    assert config.generation.stop == ["name:\xa0kept\n"] and "\xa0" in config.data.template


@pytest.mark.parametrize("word", [*WORDS, "{braces}"])
def test_a_key_that_takes_text_gets_it_as_written(word):
    config = loaded(
        f"model: {{name: a, revision: {word}}}\nmethod: {{name: sft}}\nrun:\n  dir: {word}\n"
        f"data: {{train: [{word}, {{prompt: {word}}}], strip: [{word}, null]}}\n"
        f"rewards: [{{model: b, name: {word}}}]",
        *("--generation.stop", f"[{word}, null]", "--data.columns.text", f"[{word}]"),
    )
    assert config.model.revision == str(config.run.dir) == config.rewards[0].name == word
    assert config.generation.stop == config.data.strip == [word, "null"]
    assert config.data.train == [word, {"prompt": word}] and config.data.columns == {"text": [word]}


@pytest.mark.parametrize(
    ("word", "label"), [("no", "no"), ("007", "007"), ("1.0", "1.0"), ("1", 1)]
)
def test_a_label_is_an_index_or_text(word, label):
    assert loaded(f"{CLEAN}    label: {word}").rewards[0].label == label


@pytest.mark.parametrize(
    ("word", "value"),
    [
        *(("1e-5", 1e-5), ("-1E5", -1e5), (".5", 0.5), ("10_000", 10_000), ("'1e-5'", "1e-5")),
        *(("no", False), ("True", True), ("null", None), ("!!str 1", "1"), ("{0: a}", {0: "a"})),
        *((word, word) for word in ("007", "1:30", "2024-01-02")),
    ],
)
def test_a_key_that_takes_anything(word, value):
    text = CLEAN.replace("some/model", f"a\n  load_kwargs: {{a: {word}}}")
    found = loaded(text, "--model.load_kwargs.b", word).model.load_kwargs
    assert repr(found) == repr({"a": value, "b": value})


def test_numbers_are_decimal_and_rows_have_the_types_of_json():
    config = loaded(START + "run: {seed: 010}\ndata: {train: [{prompt: 4, a: 4, b: no, c: true}]}")
    assert config.run.seed == 10
    assert config.data.train == [{"prompt": "4", "a": 4, "b": "no", "c": True}]


def test_merged_keys_give_way_and_an_alias_is_a_copy():
    text = START + (
        "data: {train: a.csv}\ngeneration: &g {top_k: 5, stop: [no]}\n"
        "evaluation: {generation: {top_k: 6, <<: *g}}"
    )
    config = loaded(text, "--generation.stop.0", "x")
    found = config.evaluation_generation
    assert (found.top_k, found.stop, config.generation.stop) == (6, ["no"], ["x"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{seed: 1, 'seed': 2}", "'seed' appears twice"),
        ("{<<: {seed: 1, seed: 2}}", "'seed' appears twice"),
        ("{<<: {seed: 1}, <<: {seed: 2}}", "'<<' appears twice"),
        ("{<<: 1}", "<< takes a section"),
        ("{seed: 1:30}", "run.seed: should be a valid integer"),
        ("{seed: !!int x}", "not what its tag says"),
        ("!!python/object:a.b {}", "is not read"),
        ("{dir: {a} b}", "quote text"),
        ("{SEED: 1}", "Did you mean 'seed'"),
        ("{dir: \x01}", r"remove the character '\\x01'"),
    ],
)
def test_a_fault_is_explained_in_a_file_and_in_a_flag(text, cause):
    with pytest.raises(UsageError, match=cause):
        loaded(f"{CLEAN}run: {text}")
    with pytest.raises(UsageError, match=cause):
        loaded(CLEAN, "--run", text)


_TEXTS = st.lists(st.sampled_from([*WORDS, *"{}[]:,#&*!'\"\n -\xa0é"]), min_size=1).map("".join)
_VALUES = {
    "optimizer.lr": st.floats(0, 1),
    "method.kl.coef": st.floats(0, 1),
    "run.seed": st.integers(0, 2**32 - 1),
    "generation.top_k": st.integers(1, 99),
    "data.cache": st.booleans(),
    "model.revision": _TEXTS,
    "evaluation.best": _TEXTS,
}


@given(st.sampled_from(list(_VALUES)), st.data())
def test_any_flag_changes_its_own_key_only(key, data):
    value = data.draw(_VALUES[key])
    expected = load_config("sentiment").model_dump()
    *sections, name = key.split(".")
    reduce(dict.get, sections, expected)[name] = value
    assert load_config("sentiment", [f"--{key}={value}"]).model_dump() == expected


@given(st.lists(_TEXTS, max_size=3))
@example(["\xa0", "a,\xa0", "1e5"])
def test_any_text_survives_being_written_as_yaml(stops):
    sections = yaml.safe_load(CLEAN) | {"generation": {"stop": stops}}
    assert loaded(yaml.safe_dump(sections, allow_unicode=True)).generation.stop == stops


def test_a_flag_leaves_the_callers_rows_alone():
    rows = [{"prompt": "a"}]
    sections = yaml.safe_load(START) | {"data": {"train": rows}}
    assert load_config(sections, ["--data.train.0.prompt=b"]).data.train == [{"prompt": "b"}]
    assert rows == [{"prompt": "a"}]
