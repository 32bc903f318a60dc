"""Files give the text and the rows that they hold: all of them, once, and unchanged."""

import bz2
import json
import lzma
import os
from datetime import datetime
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pytest
from hypothesis import example, given, strategies
from pydantic import ValidationError

from onetrunk import UsageError
from onetrunk.config.load import load_config
from onetrunk.config.save import plain, write_config
from onetrunk.data.columns.reading import read_splits
from onetrunk.data.config import DataConfig
from onetrunk.data.sources import mixtures
from onetrunk.monitoring.trackers.group import _without_rows
from sources import numbered, prompts

pytestmark = pytest.mark.usefixtures("offline_datasets")


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            rows = ({"prompt": row} if isinstance(row, str) else row for row in content)
            content = "".join(f"{json.dumps(row)}\n" for row in rows)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return next(iter(files))


def both(train, **keys):
    return read_splits(DataConfig(train=train, **keys), "prompts")


def column(name, train, **keys):
    return [row[name] for row in both(train, **keys)[0]]


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1250", "Proszę"), ("cp1252", "café"), ("shift_jis", "テスト")]
)
def test_another_encoding_has_to_be_named(encoding, text):
    table = f"prompt\na\n{text}\n"
    write({"a.csv": table.encode(encoding), "b.csv": table.encode("utf-16"), "c.csv": table})
    with pytest.raises(UsageError, match=r"a\.csv, line 3: not UTF-8 text.*data\.encoding"):
        both("a.csv")
    sources = ["a.csv", "b.csv", {"name": "c.csv", "encoding": "utf-8"}]
    assert column("prompt", sources, encoding=encoding) == ["a", text] * 3


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("zst", lambda content: pyarrow.compress(content, "zstd", asbytes=True)),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
    ],
)
def test_compressed_text_is_read_whole_or_refused(suffix, pack):
    name, content = f"a.jsonl.{suffix}", pack(b'"a"\n') + pack(b'"b"\n')
    assert column("prompt", write({name: content})) == ["a", "b"]
    with pytest.raises(UsageError, match=f"not a whole .{suffix} file"):
        both(write({name: content[:-3]}))


def test_text_that_a_model_reads_is_as_written():
    write({"a.csv": "prompt;completion;n;score\na;1,2;3,4;0,05\n"})
    (row,), _ = both("a.csv", template="{prompt} {n}")
    assert (row["completion"], row["n"], row["score"]) == ("1,2", "3,4", "0.05")
    write({"a.jsonl": '{"prompt": "a", "completion": 19.90, "n": 1e-5}'})
    (row,), _ = both("a.jsonl")
    assert (row["completion"], str(row["n"]), row["n"]) == ("19.90", "1e-5", 0.00001)


def test_a_chat_in_a_cell_is_a_chat_or_refused():
    chat = [{"role": "user", "content": "it's"}, {"role": "assistant", "content": "b"}]
    write({"a.csv": "messages,references\n" + '"{}"'.format(str(chat).replace('"', '""'))})
    Path("a.csv").write_text(Path("a.csv").read_text() + ",\"['x', 'y']\"")
    (row,), _ = both("a.csv")
    assert (row["messages"], row["references"]) == (chat, ["x", "y"])
    write({"a.csv": "prompt\n\"[{'role': 'user', 'content': 'a'}\n {'role': 'user'}]\""})
    with pytest.raises(UsageError, match=r"line 2: 'prompt' looks like a list"):
        both("a.csv")


def test_a_template_reaches_into_a_column():
    row = {"doc": {"title": "T", "parts": ["x", "y"]}}
    assert column("prompt", [row], template="{doc.title}: {doc.parts.1}") == ["T\ny"]
    assert column("doc.parts.1", [row], template="{doc.parts.1}") == ["y"]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_gives_its_cells_as_shown():
    rows = [["Title"], [], ["Prompt", "completion", "x"], ["a", 19.9, datetime(2031, 4, 5)]]
    rows += [[], ["b", 7, 0.1 + 0.2], ["c", 0.25, None], [12, True, 1e-5]]
    book = workbook(Notes=[["Read me"]], Data=rows)
    for place, shown in {"B4": "0.00", "B6": "000", "B7": "0%"}.items():
        book["Data"][place].number_format = shown
    book["Data"].merge_cells("C6:C7")
    book.save("a.xlsx")
    assert column("prompt", "a.xlsx") == ["a", "b", "c", "12"]
    assert column("completion", "a.xlsx") == ["19.90", "007", "25%", "TRUE"]
    assert column("x", "a.xlsx") == ["2031-04-05", "0.3", "0.3", "0.00001"]
    assert both("a.xlsx")[0].place(1) == "a.xlsx, sheet Data, line 6"


def test_sheets_are_splits():
    workbook(train=[["prompt"], ["a"]], dev=[["prompt"], ["b"]]).save("a.xlsx")
    assert list(map(prompts, both("a.xlsx"))) == [["a"], ["b"]]
    workbook(one=[["prompt"], ["a"]], two=[["prompt"], ["b"]]).save("a.xlsx")
    assert column("prompt", {"name": "a.xlsx", "split": "two"}) == ["b"]
    with pytest.raises(UsageError, match="among one, two"):
        both("a.xlsx")


@pytest.mark.parametrize(("cell", "cause"), [("=1+1", "no result yet"), ("#REF!", "the error")])
def test_a_cell_without_a_value_is_refused(cell, cause):
    workbook(a=[["prompt"], [cell]]).save("a.xlsx")
    with pytest.raises(UsageError, match=f"A2 .*{cause}"):
        both("a.xlsx")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("train-00000-of-00003.jsonl train-00002-of-00003.jsonl", "lack shard 1"),
        ("train-00000-of-00003.jsonl train-00001-of-00003.jsonl", "lack shard 2"),
        ("train/part-1.jsonl train/part-3.jsonl", "lack shard 2"),
        ("train-0-of-1.jsonl train-0-of-2.jsonl train-1-of-2.jsonl", "several sets"),
        ("train.jsonl train_part2.jsonl", "could each be the split"),
        ("train.jsonl train/a.jsonl", "could each be the split"),
        ("train.pkl test.jsonl", "cannot tell the format"),
        ("train/a.jsonl train/b.xls", "cannot tell the format"),
        ("train/a.jsonl train/notes.txt", "notes or rows"),
        ("train/a.jsonl train/a.json", "the same rows"),
        ("en/train.jsonl en/test.jsonl", "another split"),
        ("test.jsonl", "no train split, only 'test'"),
    ],
)
def test_a_folder_gives_all_of_a_split_or_an_error(names, cause):
    write({f"set/{name}": ["a"] for name in names.split()})
    with pytest.raises(UsageError, match=cause):
        both("set")


def test_a_nested_split_is_whole_and_stands_in_for_no_other():
    write({"set/train/a.jsonl": ["a"], "set/train/x/b.jsonl": ["b"], "set/train/._a.jsonl": "?"})
    assert column("prompt", "set") == ["a", "b"]
    with pytest.raises(UsageError, match=r"data\.eval: there is no validation split"):
        both("set", eval="set")
    assert prompts(both("set", eval={"name": "set", "split": "train[1:]"})[1]) == ["b"]


def test_a_resumed_run_of_version_1_gets_the_rows_that_it_began_with():
    files = {"train/zz.jsonl": ["b"], "train/z.txt": "prompt\na", "train/x/c.jsonl": ["c"]}
    write({f"set/{name}": content for name, content in files.items()})
    rows = both("set", eval="set", format_version=1)
    assert list(map(prompts, rows)) == [["prompt", "a", "b"]] * 2
    write({"a.csv": "prompt;completion\né;1,2\n".encode("cp1252")})
    assert column("completion", "a.csv", format_version=1, encoding="cp1252") == ["1.2"]
    write({"a.jsonl": '{"prompt": "a", "completion": 19.90}'})
    assert column("completion", "a.jsonl", format_version=1) == ["19.9"]


@pytest.fixture
def hub(monkeypatch):
    """Let every hub id stand for the folder `copy`."""
    for name in ("load_dataset", "load_dataset_builder"):
        real = getattr(datasets, name)
        monkeypatch.setattr(datasets, name, lambda _, *a, real=real, **k: real("copy", *a, **k))


def test_a_hub_layout_gives_the_rows_of_the_file(hub):
    rows = [{"prompt": "a", "answer": "2031-04-05"}]
    card = "---\nconfigs:\n- config_name: default\n  data_files: a.jsonl\n---\n"
    write({"copy/a.jsonl": rows, "copy/README.md": card})
    for source in ("copy", "owner/set", "owner/set"):
        assert list(both(source)[0]) == rows


def test_a_damaged_copy_of_a_hub_set_is_made_again(hub):
    datasets.Dataset.from_dict({"prompt": ["sound"]}).to_parquet("copy/train.parquet")
    assert column("prompt", "owner/set") == ["sound"]
    (cached,) = Path("cache").rglob("*.arrow")
    cached.write_bytes(cached.read_bytes().replace(b"sound", b"wrong"))
    assert column("prompt", "owner/set") == ["sound"]


def test_parquet_is_read_by_its_content():
    for text in ("one", "two"):
        datasets.Dataset.from_dict({"prompt": [text]}).to_parquet("a.parquet")
        os.utime("a.parquet", (1, 1))
        assert column("prompt", "a.parquet") == [text]


def test_a_list_or_a_glob_gives_every_row_with_its_source():
    write({"x/a.jsonl": ["a"], "y/a.jsonl": ["b"], "y/c.csv": "prompt\nc", "y/README.md": ""})
    assert column("data_source", ["x/a.jsonl", "y/*"]) == ["x/a.jsonl", "y/a.jsonl", "c.csv"]
    assert column("prompt", "**/*.jsonl") == ["a", "b"]
    train, held = both([{"name": "y/*", "label": "y"}], eval="x/a.jsonl")
    assert [row["data_source"] for row in (*train, *held)] == ["y", "y", "a.jsonl"]
    assert "data_source" not in both("x/a.jsonl")[0].columns


@pytest.mark.parametrize(
    "rows", [["a", "1/2"], ["Sum up a.txt"], [{"name": "Al"}], [{"name": "Bo", "label": "x"}]]
)
def test_a_list_of_rows_is_no_list_of_sources(rows):
    assert DataConfig(train=rows).train == rows


@pytest.mark.parametrize(
    ("train", "keys", "cause"),
    [
        (["a.jsonl", "b.jsonl"], {}, "cannot read b.jsonl"),
        ("*.csv", {}, "no data file matches"),
        ("*.jsonl", {}, "mixes test.jsonl"),
        ("a*.jsonl", {"eval": "a.jsonl"}, "both trained and evaluated"),
        ("a.jsonl", {"eval": "a*.jsonl"}, "both trained and evaluated"),
        ("set", {"eval": "set/../set/train.jsonl"}, "both trained and evaluated"),
        (["a*.jsonl", "a.jsonl"], {}, "count twice"),
        ("s/train-*-of-3.jsonl", {}, "lack shard 1"),
        ("t/*.jsonl", {}, "named for another split"),
        ("a.jsonl", {"eval": "set/*.jsonl"}, "named for another split"),
        ({"name": "a.jsonl", "weight": 2}, {}, "only means something in a list"),
        ([{"name": "a.jsonl", "weight": 0}], {}, "greater than 0"),
        (["a.jsonl", {"name": "test.jsonl", "weight": 1e9}], {}, "make an epoch of"),
        ("a.jsonl", {"encoding": "rot13"}, "is no encoding"),
    ],
)
def test_bad_sources_are_refused(train, keys, cause):
    names = "a test set/train s/train-0-of-3 s/train-2-of-3 t/test t/validation"
    write({f"{name}.jsonl": [name] for name in names.split()})
    with pytest.raises((UsageError, ValidationError), match=cause):
        both(train, **keys)


def test_weights_are_shares_and_lose_no_row():
    write({"a.jsonl": numbered("a", 40), "b.jsonl": numbered("b", 20)})
    sources = ["a.jsonl", {"name": "b.jsonl", "weight": 3}]
    found = column("prompt", sources, held_out=0)
    assert found == numbered("a", 40) + [text for text in numbered("b", 20) for _ in range(6)]
    train, held = map(prompts, both(sources, held_out=0.2))
    assert len(set(held)) == len(held) == 12 and not set(held) & set(train)
    assert len({*train, *held}) == 60
    assert column("prompt", sources, held_out=0, max_rows=4) == ["a 0", "b 0", "b 6", "b 13"]


def test_max_rows_spreads_over_the_rows():
    assert column("prompt", numbered("a", 9), max_rows=3) == ["a 0", "a 3", "a 6"]
    assert column("prompt", ["a"], max_rows=3) == ["a"]


def test_sources_are_relative_to_their_config_and_are_written_back():
    data = {"train": ["a.jsonl", {"name": "b*.jsonl", "weight": 2}]}
    text = json.dumps({"model": "a/b", "data": data, "method": {"name": "sft"}})
    write({"job[1]/a.jsonl": ["a"], "job[1]/b1.jsonl": ["b"], "job[1]/job.yaml": text})
    config = load_config("job[1]/job.yaml")
    assert prompts(read_splits(config.data, "prompts")[0]) == ["a", "b", "b"]
    write_config(config, Path("run"))
    assert load_config("run/config.yaml").data.train == config.data.train
    assert load_config(config).data.train == config.data.train
    flagged = load_config(config, ["--data.train", "[x.csv, y.csv]"])
    assert [Path(source.name).name for source in flagged.data.train] == ["x.csv", "y.csv"]


def job_on(train):
    return {"model": "a/b", "data": {"train": train}, "method": {"name": "sft"}}


@pytest.mark.parametrize("first", ["maths/*", "l.py:load"])
def test_sources_stay_sources_in_a_folder_with_a_space(first):
    files = {"maths/m.jsonl": ["m"], "l.py": "def load(): return ['m']", "a.jsonl": ["a"]}
    files["job.yaml"] = json.dumps(job_on([first, "a.jsonl"]))
    write({f"my work/{name}": content for name, content in files.items()})
    assert prompts(read_splits(load_config("my work/job.yaml").data, "prompts")[0]) == ["m", "a"]


def test_the_runs_encoding_garbles_no_other_source(hub):
    table = "prompt\né\n"
    write({"a.csv": table.encode("cp1252"), "b.csv": table, "c.jsonl": ["c"]})
    write({"copy/train.jsonl": '{"prompt": "é"}'})
    assert column("prompt", ["a.csv", "owner/set", "c.jsonl"], encoding="cp1252") == ["é", "é", "c"]
    with pytest.raises(UsageError, match=r"both .*a\.csv and .*b\.csv.*source's own"):
        both("a.csv", eval="b.csv", encoding="cp1252")
    for version in (1, 2):
        rows = both({"name": "a.csv", "encoding": "cp1252"}, eval="b.csv", format_version=version)
        assert list(map(prompts, rows)) == [["é"], ["é"]]


def test_a_source_may_be_named_twice_and_a_glob_may_choose():
    write({f"set/train-{at}-of-3.jsonl": [f"row {at}"] for at in range(3)} | {"test.txt": "t"})
    assert prompts(both("set/train*", eval="set/train*")[1]) == ["row 0", "row 1", "row 2"]
    start, end = ({"name": "set", "split": split} for split in ("train[:2]", "train[2:]"))
    assert list(map(prompts, both(start, eval=end))) == [["row 0", "row 1"], ["row 2"]]
    assert column("prompt", "set/train-[02]*") == ["row 0", "row 2"]
    assert column("prompt", "test*") == ["t"]


def test_each_source_has_its_prompts_given_or_inferred():
    texts = [{"chosen": f"Q? {word} yes", "rejected": f"Q? {word} no"} for word in "abcd"]
    asked = [{"prompt": f"P: {word}", "chosen": "yes", "rejected": "no"} for word in "abcd"]
    write({"texts.jsonl": texts, "asked.jsonl": asked})
    for train in (["texts.jsonl", "asked.jsonl"], ["asked.jsonl", "texts.jsonl"]):
        rows, held = read_splits(DataConfig(train=train, held_out=0.375), "pairs")
        assert [row["data_source"] for row in held] == ["asked.jsonl"] * 3
        with pytest.raises(UsageError, match=r"asked\.jsonl.*texts\.jsonl.*data\.chat"):
            assert rows.prompts_are_inferred


_WEIGHTS = strategies.sampled_from([0.1, 0.3, 1 / 3, 1.0, 2.0, 7.0])


@given(
    strategies.lists(
        strategies.tuples(strategies.integers(1, 300), _WEIGHTS), min_size=1, max_size=4
    )
)
@example([(100, 1.0), (1003, 2.0), (100, 1.0)])
def test_an_epoch_uses_every_row(sources):
    sizes, weights = zip(*sources, strict=True)
    counts = mixtures.share_out(total := mixtures.count_epoch(sizes, weights), weights)
    assert sum(counts) == total
    for size, count in zip(sizes, counts, strict=True):
        assert set(mixtures.spread(size, count)) == set(range(size))


def test_a_saved_list_of_sources_is_not_taken_for_rows():
    config = load_config(job_on(["org/set", datasets.Dataset.from_dict({"prompt": ["a"]})]))
    assert _without_rows(plain(config))["data"]["train"][0]["name"] == "org/set"
    write_config(config, Path("run"))
    with pytest.raises(UsageError, match=r"data\.train\.1: this run was given a dataset"):
        load_config("run/config.yaml")
