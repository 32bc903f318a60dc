"""Files that have two readings. Each is read as it was meant, with a warning, or refused."""

from pathlib import Path

import pytest

from onetrunk import UsageError
from onetrunk.config.yaml_loader import parse_yaml
from onetrunk.data.columns.reading import read_rows
from onetrunk.data.config import RowsConfig

TABS = "prompt\tcompletion\n"


def prompts(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [row["prompt"] for row in read_rows("data", name, RowsConfig(train=name), "prompts")]


@pytest.mark.parametrize(
    "name, content, expected, warning",
    [
        ("a.tsv", TABS + '"Hi, you"\tb\n"Say ""x"""\tc\n', ["Hi, you", 'Say "x"'], ""),
        ("a.tsv", TABS + '"Hi, you"\tb\n', ["Hi, you"], "a spreadsheet's"),
        ("a.tsv", TABS + '"Hi, you"\tb\nWell, no\tc\n', ['"Hi, you"', "Well, no"], ""),
        ("a.tsv", TABS + '"Hi"\tb\n', ['"Hi"'], ""),
        ("a.csv", "Author,Me\nDate,Today\n\nprompt,n\na,1\n", ["a"], "skipped 2 lines"),
        ("a.txt", "a\n\ufeffb\n", ["a", "b"], ""),
        ("a.txt", "Hi, you\nSo, what\n", ["Hi, you", "So, what"], ""),
        ("a.txt", "[INST] a\n{b}\n", ["[INST] a", "{b}"], ""),
    ],
)
def test_it_is_read_as_it_was_meant(caplog, name, content, expected, warning):
    assert prompts(name, content) == expected
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", ",question,type\n0,q0,text\n1,q1,image\n", "no column 'prompt'"),
        ("a.csv", "question,type\r\r\nq0,text\r\r\nq1,image\r\r\n", "no column 'prompt'"),
        ("a.csv", "Prompt, completion pairs\n\nprompt,completion\na,b\n", "header or a title"),
        ("a.csv", '"prompt","n"\n"a","b"\n\ufeff"prompt","n"\n', "line 3: the header appears"),
        ("a.csv", "prompt,n\na,b\nPrompt,N\n", "line 3: the header appears"),
        ("a.txt", (TABS + "a\tb\n").encode("utf-16"), r"Rename the file to \.tsv"),
        ("a.txt", "a\r\n".encode("utf-16") + b"second\r\n", "line 2: not UTF-16"),
        ("a.txt", "prompt,answer\na,4\n", r"Rename the file to \.csv"),
        ("a.txt", "frage;antwort\na;4\n", r"Rename the file to \.csv"),
        ("a.txt", '{"prompt": "a"}', r"Rename the file to \.json"),
        ("a.txt", '[\n {\n  "prompt": "a"\n }\n]', r"Rename the file to \.json"),
        ("a.tsv", TABS + '"a\tb\nc\td\tx\n5"\tf\n', "line 3: this is either a row"),
        ("a.csv", "prompt\na\n\ufeffprompt\n", "line 3: the header appears"),
        ("a.csv", "Text;\nFrage;Antwort\n", "names one column of 2"),
        ("a.csv", "prompt,n\na,1\nb,2\nTotal,3\n", "line 4: this looks like a row of totals"),
        ("a.txt", b"\xdcber\nok\n" + "für".encode(), "line 1: not UTF-8.*data.encoding"),
    ],
)
def test_it_is_refused(name, content, message):
    with pytest.raises(UsageError, match=message):
        prompts(name, content)


def test_text_in_a_config_stays_as_written():
    rows = parse_yaml("a", "data: {train: [{Completion: 1.10, output: 2.50}]}")["data"]["train"]
    assert rows == [{"Completion": "1.10", "output": "2.50"}]
    template = "Bonjour,\xa0question\xa0:\xa0{prompt}"
    assert parse_yaml("a", f"data:\n  template: {template}")["data"]["template"] == template


def test_a_count_with_a_point_for_thousands_is_refused():
    with pytest.raises(UsageError, match=r"the count 10\.000 without a point"):
        parse_yaml("a", "run: {steps: 10.000}")
