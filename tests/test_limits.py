"""Rows and configs beyond the stated limits are refused."""

import gzip
import io
import json
from functools import reduce
from pathlib import Path

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from onetrunk import UsageError
from onetrunk.config.load import load_config
from onetrunk.data.sources.decoding import decode_lines
from onetrunk.data.sources.limits import CONFIG, ROW
from reading import rows_of

MINIMAL = {"model": "some/model", "data": {"train": "rows.jsonl"}, "method": {"name": "sft"}}
LONG = "a" * 500


@pytest.fixture
def short_rows(monkeypatch):
    monkeypatch.setitem(vars(ROW), "characters", 100)


def read(name, text):
    content = text.encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return rows_of(name)


def nested(depth, width=1):
    return reduce(lambda inner, _: [inner] * width, range(depth), "x")


def holding_itself():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize(
    ("name", "text", "place"),
    [
        ("a.txt", f"a\n{LONG}", "line 2"),
        ("a.txt.gz", f"a\n{LONG}", "line 2"),
        ("a.jsonl", f'"a"\n"{LONG}"', "line 2"),
        ("a.json", json.dumps(["a", LONG]), "row 2"),
        ("a.json", json.dumps(["a", LONG[:101]]), "row 2"),
        ("a.json", json.dumps(["a", {"prompt": "b", "c": ["d"] * 500}], indent=1), "row 2"),
        ("a.csv", f"prompt,b\n{LONG},b", "line 2"),
        ("a.csv", 'prompt,b\n"open\n' + "a,b\n" * 99, "line 2"),
        ("a.tsv", f"prompt\tb\n{LONG}\tb", "line 2"),
    ],
    ids=lambda value: value[:12],
)
def test_a_long_row_in_a_file(short_rows, name, text, place):
    with pytest.raises(UsageError, match=f"{name}, {place}: .*limit of 100 characters"):
        read(name, text)


@pytest.mark.parametrize("source", [list, Dataset.from_list])
def test_a_long_row_in_python(short_rows, source):
    with pytest.raises(UsageError, match=r"row 2: .*limit of 100 characters"):
        rows_of(source([{"prompt": "a" * 100}, {"prompt": "a" * 101}]))


@given(st.lists(st.text("ab ,]", min_size=1, max_size=60), min_size=1), st.sampled_from([None, 9]))
def test_a_json_document_may_be_longer_than_a_row(texts, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(ROW), "characters", 100)
        items = [{"prompt": text} for text in texts * 3]
        text = json.dumps({"data": items}, indent=indent)
        assert list(read("a.json", text)) == items
        with pytest.raises(json.JSONDecodeError) as fault:
            json.loads(f"{text}]")
        where = f"line {fault.value.lineno}: .*column {fault.value.colno}"
        with pytest.raises(UsageError, match=where):
            read("a.json", f"{text}]")


def test_an_endless_line_is_not_read_to_its_end():
    class Endless(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            buffer[:] = b"a" * len(buffer)
            return len(buffer)

    with pytest.raises(UsageError, match=r"line 1: .*16,000,000 characters"):
        next(ROW.check_lines("a", decode_lines("a", io.BufferedReader(Endless()), 16**6, "")))


def test_a_gzip_bomb_of_short_lines():
    with pytest.raises(UsageError, match="limit of 500 times its size"):
        read("a.txt.gz", f"{' ' * 9999}\n" * 1000)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("depth", [ROW.depth, 100_000])
def test_deep_json(name, depth):
    with pytest.raises(
        UsageError, match=f"{name}.*: the row is nested deeper than the limit of 64"
    ):
        read(name, f'{{"prompt": "a", "b": {"[" * depth}{"]" * depth}}}')


def test_deep_rows_in_python():
    def rows(value):
        config = load_config(MINIMAL | {"data": {"train": [{"prompt": "a", "b": value}]}})
        return rows_of(config.data.train)

    assert rows(nested(ROW.depth - 1))
    for value in (nested(5000), holding_itself()):
        with pytest.raises(UsageError, match="row 1: the row is nested deeper"):
            rows(value)
    with pytest.raises(UsageError, match="limit of 2,000,000 values"):
        rows(nested(9, width=1000))


@pytest.mark.full
def test_rows_in_python_do_not_count_as_config():
    rows = ["a"] * 2 * CONFIG.values
    assert load_config(MINIMAL | {"data": {"train": rows}}, ["--run.seed=1"]).data.train == rows


def alias_bomb(first, later):
    levels = [f"k{n + 1}: &a{n + 1} " + later.format(", ".join([f"*a{n}"] * 9)) for n in range(9)]
    return f"{{k0: &a0 {first}, {', '.join(levels)}}}"


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (alias_bomb("x", "[{}]"), "50,000 values"),
        (alias_bomb("{x: 1}", "{{<<: [{}]}}"), "50,000 values"),
        (alias_bomb("x" * 9999, "[{}]"), "1,000,000 characters"),
        ("&a [*a]", "32 levels"),
        ("&a {<<: *a}", "32 levels"),
        ("[" * 100_000, "32 levels"),
        ("#" * 1_000_001, "1,000,000 characters"),
    ],
    ids=lambda value: value[:16],
)
def test_yaml_in_a_file_and_in_a_flag(text, limit):
    Path("a.yaml").write_text(f"model:\n  load_kwargs: {text}")
    with pytest.raises(UsageError, match=f"a.yaml: the config .* limit of {limit}"):
        load_config("a.yaml")
    with pytest.raises(UsageError, match=f"^--model.load_kwargs: the config .* limit of {limit}"):
        load_config(MINIMAL, ["--model.load_kwargs", text])


@pytest.mark.parametrize(
    "value", [nested(5000), nested(9, 9), holding_itself(), "x" * 10**6], ids=type
)
def test_a_dict(value):
    with pytest.raises(UsageError, match=r"^model\.load_kwargs: the config .* limit"):
        load_config(MINIMAL | {"model": {"name": "a", "load_kwargs": {"a": value}}})


def test_a_flag_with_a_deep_key():
    with pytest.raises(UsageError, match="limit of 32 levels"):
        load_config(MINIMAL, [f"--model.load_kwargs{'.a' * 5000}=1"])
