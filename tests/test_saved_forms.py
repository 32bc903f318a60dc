"""Data files as people save them give the rows of clean ones, or a message that says why not."""

import csv
import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onetrunk import UsageError
from onetrunk.core.user_code import Call
from onetrunk.data.columns.reading import read_rows
from onetrunk.data.columns.table import references_of
from onetrunk.data.config import RowsConfig
from onetrunk.data.sources import stores
from onetrunk.scoring.rewards.function import FunctionReward
from onetrunk.scoring.rewards.samples import Samples

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read(content, name="a.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    config = RowsConfig(train=name, **options)
    return read_rows("data.train", name, config, "prompts")


def column(rows, name="prompt"):
    return [row[name] for row in rows]


_WORDS = ["NA", "null", "007", "no", "1:30", "2024-01-02", "{x}", "café", "5€", "1,234", "text"]
_CELLS = st.lists(st.sampled_from([*_WORDS, *' ,;|"\t\n']), max_size=4).map("".join)
_ROW = st.builds(lambda one, other: {"prompt": f"a{one}", "gold_answer": other}, _CELLS, _CELLS)
_ROWS = st.lists(_ROW, min_size=1, max_size=4)
_SPELLINGS = st.sampled_from(
    [str, str.upper, "{} ".format, "\xa0{}\xa0".format, lambda name: name.replace("_", " ").title()]
)


@st.composite
def saved(draw, text, name):
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    encoding = draw(st.sampled_from(ENCODINGS))
    # Without a mark, UTF-16 is known by its first character.
    has_mark = encoding[-2:] in ("le", "be") and draw(st.booleans())
    content = ("\ufeff" * has_mark + text).encode(encoding)
    return (gzip.compress(content), f"{name}.gz") if draw(st.booleans()) else (content, name)


@settings(max_examples=200)
@given(_ROWS, _SPELLINGS, st.data())
def test_any_saved_table_gives_its_rows(rows, spelt, data):
    separator = data.draw(st.sampled_from(",;\t"))
    quoting = data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    text = io.StringIO()
    text.write(f"sep={separator}\n" * data.draw(st.booleans()))
    quoting = csv.QUOTE_ALL if separator == "\t" else quoting  # otherwise it may be in doubt
    table = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
    titles = [[], [["Our prompts"]], [["Our prompts", ""], ["", ""]], [["Saved", "today"], []]]
    table.writerows([*data.draw(st.sampled_from(titles)), map(spelt, rows[0])])
    for row in rows:
        table.writerows([row.values(), *data.draw(st.sampled_from([[], [[]], [["", ""]]]))])
    name = data.draw(st.sampled_from(["a.csv", "a.tsv"]))
    found = read(*data.draw(saved(text.getvalue(), name)))
    assert list(found.as_given()) == rows
    assert [{name: row[name] for name in rows[0]} for row in found] == rows


@given(_ROWS, _SPELLINGS, st.data())
def test_any_saved_json_gives_its_rows(rows, spelt, data):
    items = [{spelt(name): cell for name, cell in row.items()} for row in rows]
    lines = "\n\n".join(json.dumps(item, ensure_ascii=False) for item in items)
    forms = [("a.jsonl", lines), ("a.json", lines)] + [
        ("a.json", json.dumps(document, ensure_ascii=False, indent=indent))
        for document in (items, {"data": items})
        for indent in (None, 1)
    ]
    name, text = data.draw(st.sampled_from(forms))
    assert list(read(*data.draw(saved(text, name))).as_given()) == rows


def test_joined_files_and_a_lone_row():
    assert column(read('\ufeff"a"\n\ufeff"b"\n', "a.jsonl")) == ["a", "b"]
    assert column(read('{"tags": ["x", "y"], "prompt": "a"}', "a.json")) == ["a"]


def test_what_is_skipped_or_assumed_is_reported(caplog):
    rows = read("Export;\nby Zoë;\n;\nprompt;id\na;1\n;\nb;2\n")
    assert column(rows) == ["a", "b"] and rows.place(1) == "a.csv, line 7"
    assert "a.csv: skipped 2 lines of text above the header on line 4" in caplog.text
    assert "a.csv: skipped 1 empty rows, from line 6" in caplog.text


def test_a_header_is_found_by_the_columns_that_the_config_names():
    rows = read("My set\nQuestion;kind\nWhy?;text\n", columns={"prompt": "QUESTION"})
    assert column(rows) == ["Why?"]


def test_a_name_may_be_wrapped_in_its_cell():
    rows = read('"Gold\nanswer",prompt\nb,a\n')
    assert list(rows.as_given()) == [{"gold_answer": "b", "prompt": "a"}]


def test_a_lone_column_keeps_its_commas():
    rows = read('prompt\nYes, no\n"a;b"\nSum up, text\nx; prompt\n')
    assert column(rows) == ["Yes, no", "a;b", "Sum up, text", "x; prompt"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prompt\né\n".encode() + b"a\xe9\n", "line 3: not UTF-8"),
        (b"prompt\na\xe9\n" + "é\n".encode(), "line 2: not UTF-8"),
        ("prompt\ncafé ".encode() + b"\xe9\n", "line 2: not UTF-8"),
        ("prompt\na\n".encode("utf-8-sig") + b"\xe9\n", "line 3: not UTF-8"),
        ("prompt\n\u0434\u043e\u043c\u0430\n".encode("cp1251"), "line 2: not UTF-8"),
        (b"prompt\na\x81\n", "line 2: not UTF-8"),
        (b"prompt\na\n\0\0\0", "line 3: not UTF-8"),
        ("prompt\na\n".encode("utf-16")[:-1], "line 2: not UTF-16"),
        ("Text\nprompt;id\na;1\n", "line 1: this is either the header or a title"),
        ("question,kind\nWhy?,text\nHow?,code\n", "line 2: no column 'prompt'"),
        ("\n" * 50 + "prompt\na\n", "among the first 50 lines"),
        ("prompt;id\na;b;1\n", "line 2: 3 cells.* holds semicolons"),
        ("prompt;reward\na;1,234\n", "line 2: '1,234' .* decimals or thousands"),
        ("prompt;reward\na;950\nb;1.234\n", "line 3: '1.234' .* decimals or thousands"),
        ("prompt;reward\na;0,5\nb;0.5\n", "line 2: '0,5' .* line 3 has '0.5'"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_file_that_leaves_doubt_is_refused(content, cause):
    with pytest.raises(UsageError, match=f"^a.csv.*{cause}"):
        read(content)


@pytest.mark.parametrize(
    ("cells", "expected", "report"),
    [
        (["0,05", "-2", "", "NA", "007"], ["0.05", "-2", "", "NA", "007"], "is read as '0.05'"),
        (["1,234", "1,5E-05"], ["1.234", "1.5E-05"], "is read as '1.5E-05'"),
        (["1.234,5", "1\xa0234,5"], ["1234.5", "1234.5"], "is read as '1234.5'"),
        (["1,234", "7"], None, ""),
        (["0,5", "1.234"], None, ""),
        (["1,2", "1,2,3"], None, ""),
        (["add 0,5 l", "0.5"], None, ""),
    ],
)
def test_decimal_commas(cells, expected, report, caplog):
    rows = read("prompt;x\n" + "".join(f"take 1,5;{cell}\n" for cell in cells))
    assert column(rows, "x") == (expected or cells) and set(column(rows)) == {"take 1,5"}
    assert report in caplog.text and bool(report) == bool(caplog.text)


def test_what_may_be_a_list_stays_as_typed_and_still_gives_its_number():
    cells = column(read("prompt;answer\na;0,2\nb;11,13\nc;7\n"), "answer")
    assert cells == ["0,2", "11,13", "7"] and list(map(float, cells)) == [0.2, 11.13, 7]


def test_without_semicolons_only_a_reward_has_decimal_commas():
    (row,) = read("prompt\tlabels\tReward\na\t8,20\t0,5\n", "a.tsv")
    assert (row["labels"], row["reward"]) == ("8,20", "0.5")


def test_a_reward_function_takes_a_column_by_either_name():
    def reward(gold_answer, Level):
        return gold_answer + Level

    rows = read("PROMPT, Gold Answer ,Level\na,b,c\n")
    samples = Samples(list(rows), ["x"], [[1]], 1)
    assert FunctionReward("key", Call(function=reward), [rows])(samples) == ["b", "c"]
    assert references_of(rows[0], "GOLD answer") == ["b"]


def test_columns_that_differ_only_in_case_stay_apart():
    rows = read("Prompt,prompt,X,x\na,b,c,d\n")
    assert (
        list(rows) == list(rows.as_given()) == [{"Prompt": "a", "prompt": "b", "X": "c", "x": "d"}]
    )


def test_rows_on_disk_are_read_in_any_order_and_outlive_their_file(monkeypatch):
    monkeypatch.setattr(stores, "_IN_MEMORY", 10)
    monkeypatch.setattr(stores, "_BLOCK", 40)
    texts = [f"row {'x' * number}" for number in range(60)]
    rows = read("\n".join(texts), "a.txt")
    Path("a.txt").write_text("edited")
    assert column(rows.select([59, 0, 1, 30, 1])) == [texts[at] for at in (59, 0, 1, 30, 1)]
    assert [(a["prompt"], b["prompt"]) for a, b in zip(rows, rows[::-1], strict=True)] == list(
        zip(texts, texts[::-1], strict=True)
    )
