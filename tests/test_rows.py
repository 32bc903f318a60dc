"""From files, folders and sets to rows."""

import csv
import gzip
import io
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import datasets
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from onetrunk import UsageError
from onetrunk.data.config import RowsConfig, SetConfig
from onetrunk.data.sources.names import looks_like_hub_id
from sources import dataset_of, numbered, prompts, read, split

pytestmark = pytest.mark.usefixtures("offline_datasets")

ROWS = [
    {"prompt": "NA", "completion": "007"},
    {"prompt": 'café, "{braces}"\u2028', "completion": "null"},
    {"prompt": "two\nlines\there", "completion": ""},
]


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def json_lines(rows):
    return "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def table(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("name", "text", "last"),
    [
        ("rows.jsonl", json_lines(ROWS), "line 5"),
        ("rows.json", json_lines(ROWS), "line 5"),
        ("rows.json", json.dumps(ROWS, indent=1), "row 3"),
        ("rows.json", json.dumps({"data": ROWS}), "row 3"),
        ("rows.CSV", table(ROWS), "line 4"),
        ("rows.tsv", table(ROWS, delimiter="\t"), "line 4"),
        ("rows.tsv", table(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL), "line 4"),
    ],
)
def test_every_format_gives_the_same_rows(name, text, last, compressed):
    content = text.encode("utf-8-sig")
    name = write(f"{name}.gz", gzip.compress(content)) if compressed else write(name, content)
    rows = read(Path(name))
    assert list(rows) == ROWS
    assert rows.place(2) == f"{name}, {last}"


@given(st.lists(st.tuples(st.text('a ,"\t\n'), st.text('b ,"\t\n')), min_size=1))
def test_any_cells_survive_a_spreadsheet(cells):
    rows = [{"prompt": first, "y": f"b{second}"} for first, second in cells]
    assert list(read(write("rows.csv", table(rows)))) == rows
    try:
        assert list(read(write("rows.tsv", table(rows, delimiter="\t")))) == rows
    except UsageError as error:
        assert "either a row or the rest of a quoted cell" in str(error)


@pytest.mark.parametrize("cell", ['"Up" is good', '"Up', '"Up"', 'say "hi"', '5" nail'])
def test_quotes_in_an_unquoted_tsv_are_text(cell):
    rows = read(write("rows.tsv", f"prompt\tid\n{cell}\t1\nnext\t2\n"))
    assert prompts(rows) == [cell, "next"]


def test_tables_as_people_save_them(caplog):
    limit = csv.field_size_limit()
    rows = read(write("rows.csv", f"prompt,,\n{'a' * 2 * limit},,\n,,\n\n b,,\n"))
    assert list(rows) == [{"prompt": "a" * 2 * limit}, {"prompt": " b"}]
    assert csv.field_size_limit() == limit
    assert "skipped 1 empty rows, from line 3" in caplog.text
    assert prompts(read(write("typed.csv", 'id, prompt\n1, "a, b"\n'))) == ["a, b"]


def test_each_line_of_text_is_a_row():
    rows = read(write("rows.txt", ' null \r\n\r\n  \n{"a": 1}'))
    assert prompts(rows) == [" null ", '{"a": 1}']
    assert rows.place(1) == "rows.txt, line 4"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "\n\n", "a.jsonl has no rows"),
        ("a.json", "", "a.json has no rows"),
        ("a.csv", "prompt\n", "a.csv has no rows"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' appears twice"),
        ("a.json", '["a", {"b": {"c": 1, "c": 2}}]', "a.json: the key 'c' appears twice in"),
        ("a.json", '[\n"a",\n]', "a.json, line 3: not JSON"),
        ("a.json", '["a", {"prompt": 7}]', "a.json, row 2: a prompt should be text"),
        ("a.json", '["a"] ["b"]', "line 1: not JSON .Extra data, column 7"),
        ("a.json", '{"data": ["a" "b"]}', "line 1: not JSON .Expecting ',' delimiter, column 15"),
        ("a.csv", "Title,,\nquestion,b,c\n1,2,3", "line 1: several columns have no name"),
        ("a.csv", 'prompt,id\n"a\nb",1\nc', "line 4: 1 cells, but the header"),
        ("a.tsv", "prompt\tid\na\t1\t2", "line 2: 3 cells"),
        ("a.csv", 'prompt,id\n"a,1\nb,2', "line 2: a quoted cell does not end"),
        ("a.tsv", 'prompt\tid\n"a\t1\nb"\t2', "line 3: this is either a row"),
        ("a.csv", "prompt,prompt\na,b", "line 1: the column 'prompt' appears twice"),
        ("a.csv", "prompt,id\na,1\nprompt,id\nb,2", "line 3: the header appears again"),
        ("a.csv", "Promt;ID\na;1", "line 2: no column 'prompt'.* are: Promt, ID. Did you mean"),
        ("a.txt.gz", gzip.compress(b"a", mtime=0)[:-4], "not a whole .gz file"),
        ("a.parquet", "prompt", "cannot load 'a.parquet' as Parquet"),
        ("a.xlsx", "PK", "cannot load 'a.xlsx' as an Excel workbook"),
        ("a.xls", "", "cannot tell the format of a.xls"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_cause(name, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(write(name, content))


def test_parquet_and_saved_sets_stay_on_disk():
    Dataset.from_list(ROWS).to_parquet("rows.parquet")
    Path("rows.parquet").rename("rows[1].parquet")
    Dataset.from_list(ROWS).save_to_disk("saved")
    for name in ("rows[1].parquet", "saved"):
        rows = read(name)
        assert list(rows) == ROWS
        assert rows.place(1) == f"{name}, row 2"
    assert not list(Path("cache").rglob("*.arrow"))


def test_a_dataset_is_read_in_batches_also_after_select(monkeypatch):
    dataset = dataset_of(train=2000)["train"].with_format("numpy")
    assert RowsConfig(train=dataset).train is dataset
    rows, fetch, calls = read(dataset), Dataset.__getitem__, []
    monkeypatch.setattr(Dataset, "__getitem__", lambda *args: calls.append(1) or fetch(*args))
    for indices in (range(5, 2000), range(1999, 0, -7), [3, 3, 2]):
        assert prompts(rows.select(indices)) == [f"train {index}" for index in indices]
    assert len(calls) < 10
    assert type(rows[-1]["prompt"]) is str


def test_a_selection_keeps_places_and_has_its_own_columns():
    rows = read(iter(["a", {"prompt": "b", "id": 1}, "c"]))
    chosen = rows.select([2, 1, 0]).select([0, 2])
    assert prompts(chosen) == ["c", "a"] and prompts(rows[1:]) == ["b", "c"]
    assert (chosen.key, chosen.place(0)) == ("data.train", "data.train, row 3")
    assert (rows.columns, chosen.columns) == ({"prompt", "id"}, {"prompt"})


def test_a_plain_folder_is_read_by_our_own_readers():
    write("set/imdb_train.csv", "prompt\nNA\n007\n")
    write("set/dev.jsonl", '"held"')
    write("set/test.jsonl", "broken, but not read")
    write("set/LICENSE.txt", "not data")
    assert split("set") == (["NA", "007"], ["held"])
    assert split({"name": Path("set"), "split": "train[1:]"}) == (["007"], ["held"])


@pytest.mark.parametrize("pattern", ["set/data/train-{}-of-11.txt", "set/train/part{}.txt"])
def test_shards_are_joined_in_order(pattern):
    for number in range(11):
        write(pattern.format(number), f"train {number}")
    assert prompts(read("set")) == numbered("train", 11)
    assert read("set").place(10) == f"{pattern.format(10)}, line 1"


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        (["a.md"], {}, "has no data files"),
        (["a.txt", "b.txt"], {}, "which split to use among a, b"),
        (["train.txt", "train.csv"], {}, "could each be the split"),
        (["train.txt"], {"split": "trian"}, "Did you mean 'train'"),
        (["train.txt"], {"split": "train[5]"}, "data.train.split: cannot read"),
        (["train.txt"], {"split": "train[5:]"}, r"train\[5:\] of set has no rows"),
        (["train.txt"], {"config": "en"}, "data.train.config does not apply"),
        (["train.txt"], {"revision": "main"}, "data.train.revision does not apply"),
        (["a.txt"], {"name": "set/a.txt", "split": "train"}, "data.train.split does not apply"),
    ],
)
def test_a_folder_that_leaves_doubt_is_refused(files, options, cause):
    for name in files:
        write(f"set/{name}", "a")
    with pytest.raises(UsageError, match=cause):
        read({"name": "set", **options})


CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en/a.*}, {split: validation, path: en/b.*}]
- config_name: de
  data_files: [{split: train, path: de.*}]
---
"""


@pytest.mark.parametrize("suffix", ["parquet", "json", "csv"])
def test_a_folder_laid_out_as_on_the_hub(suffix):
    def save(name, *texts):
        getattr(Dataset.from_dict({"prompt": texts}), f"to_{suffix}")(f"set/{name}.{suffix}")

    write("set/README.md", CARD)
    save("en/a", "NA", "null")
    save("en/b", "held")
    save("de", "007")
    assert split({"name": "set", "config": "en"}) == (["NA", "null"], ["held"])
    assert prompts(read({"name": "set", "config": "de"})) == ["007"]
    save("de", "edited")
    assert prompts(read({"name": "set", "config": "de"})) == ["edited"]
    with pytest.raises(UsageError, match=r"'en', 'de'.* Set data\.train\.config"):
        read("set")


def test_the_cells_of_a_csv_set_on_the_hub_are_text(monkeypatch):
    write("copy/train.csv", table(ROWS))
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *args, **kw: load("copy", *args, **kw))
    build = datasets.load_dataset_builder
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda _, *a, **k: build("copy", *a, **k))
    assert list(read("owner/set")) == ROWS


@pytest.mark.parametrize(
    "asked", ["train[:3]", "train[-2:]", "train[25%:75%]", "train[-35%:]", "test+train[5:99]"]
)
def test_slices_are_those_of_datasets(asked):
    for name, dataset in dataset_of(train=14, test=2).items():
        dataset.to_parquet(f"set/{name}.parquet")
    expected = datasets.load_dataset("set", split=asked)
    assert prompts(read({"name": "set", "split": asked})) == prompts(expected)


def test_a_hub_id_is_loaded_with_its_options(monkeypatch):
    load = Mock(return_value=dataset_of(train=5, validation=1, test=1))
    monkeypatch.setattr(datasets, "load_dataset", load)
    source = {"name": "owner/set", "config": "3.0.0", "split": "train[3:]", "revision": "abc"}
    assert split(source) == (["train 3", "train 4"], ["validation 0"])
    load.assert_called_once_with("owner/set", "3.0.0", revision="abc")
    assert read(source).place(0) == "owner/set, split train, row 4"
    load.side_effect = ConnectionError("No route.")
    with pytest.raises(UsageError, match=r"'owner/set' as a hub id .* No route"):
        read("owner/set")


def test_a_config_of_the_hubs_parquet_export_is_a_folder():
    for config in ("de-en", "fr-en"):
        for name in ("train", "validation"):
            rows = datasets.Dataset.from_list([{"prompt": f"{config} {name}"}])
            rows.to_parquet(f"set/{config}/{name}/0000.parquet")
    source = {"name": "owner/set", "config": "fr-en", "revision": "refs/convert/parquet"}
    real = datasets.load_dataset
    with patch.object(datasets, "load_dataset", lambda _, *a, **k: real("set", *a, **k)):
        assert split(source) == (["fr-en train"], ["fr-en validation"])


@pytest.mark.parametrize(
    "name", ["a.jsonl", "data/a.csv.gz", "data/a.jsnol", "a.dat", "./a", "~/a", "a/b/c", "text"]
)
def test_a_mistyped_file_is_never_asked_of_the_hub(name, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", Mock(side_effect=AssertionError))
    assert not looks_like_hub_id(name)
    with pytest.raises(UsageError, match=r"data\.train: cannot read .*No such file"):
        read(name)


def test_hub_ids():
    assert all(map(looks_like_hub_id, ["imdb", "trl-lib/tldr", "a/set-v1.0", "a/wiki.en"]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eval": ["a"], "held_out": 0.1}, "no data.eval"),
        ({"held_out": 1}, "less than 1"),
        ({"held_out": False}, "not a switch"),
        ({"strip": [" "]}, "more than whitespace"),
        ({"columns": {"prompt": []}}, "at least 1"),
        ({"train": {"name": "a", "splt": "b"}}, "train.splt"),
        ({"train": 7}, "should be a file"),
        ({"train": Dataset.from_list(ROWS).to_pandas()}, "is a data frame"),
    ],
)
def test_a_bad_config_is_refused(options, cause):
    with pytest.raises(ValidationError, match=cause):
        RowsConfig(**{"train": ["a"], **options})


def test_a_config_survives_being_written_out():
    config = RowsConfig(train=SetConfig(name="a", split="b"), eval=("c",))
    assert RowsConfig(**config.model_dump(mode="json", warnings="error")) == config


def test_text_files_need_no_heavy_import():
    script = f"""
import sys
from onetrunk.data import config
from onetrunk.data.columns import reading
reading.read_splits(config.RowsConfig(train={write("a.txt", "a")!r}), "prompts")
assert not {{"torch", "datasets", "pyarrow"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
