"""RL4LMs' data pools, from rows that are laid out like the hub's to the text that a model reads."""

import json
from pathlib import Path

import pytest

from onetrunk.compat import pools
from onetrunk.config.importers.rl4lms.task import convert_rl4lms
from onetrunk.config.load import load_config
from onetrunk.core.errors import UsageError
from onetrunk.core.template import Template
from onetrunk.data.columns.reading import read_rows, read_splits
from onetrunk.data.columns.table import references_of
from test_convert_rl4lms import task


def cell(value, is_header=False, column_span=1):
    return {"value": value, "is_header": is_header, "column_span": column_span, "row_span": 1}


TABLE = {
    "table": [
        [cell("Who", True), cell("Score", True, 2)],
        [cell("Ann", True), cell("3"), cell("4")],
    ],
    "highlighted_cells": [[1, 2]],
    "table_page_title": "Cup",
    "table_section_title": "",
    "sentence_annotations": {"final_sentence": ["Ann got 4.", "It was 4."]},
}
SUBTABLE = (
    "<table> <cell> 4 <col_header> Score </col_header> <row_header> Ann </row_header> </cell> "
    "</table>"
)
STORY = {
    "document": {"summary": {"text": " Tom\nsails."}, "text": "The whole book."},
    "question": {"text": "Who sails?"},
    "answers": [{"text": "Tom "}, {"text": "He does"}],
}
PAIR = {"translation": {"en": "cat", "de": "Katze", "ro": "pisica"}}
AFFIXES = {"prompt_prefix": "{a} ", "prompt_suffix": " b"}
WMT = {"wmt_id": "wmt16", "source_language": "en", "target_language": "ro"}
CONCEPTS = {"prefix": "use: ", "concept_separator_token": ", ", "concept_end_token": "."}

POOLS = [
    ("imdb", {}, "stanfordnlp/imdb", {"text": "a b c d e"}, [("a b", ["a b c d e"])]),
    ("imdb_seq2seq", {}, "stanfordnlp/imdb", {"text": "a b c", "label": 1}, [("a", ["b c"])]),
    (
        "cnn_daily_mail",
        AFFIXES | {"truncate_article": 2},
        "abisee/cnn_dailymail",
        {"article": "x y z", "highlights": "x"},
        [("{a} x y b", ["x"])],
    ),
    (
        "commongen",
        CONCEPTS,
        "allenai/common_gen",
        {"concepts": ["dog", "run"], "target": "Dogs run."},
        [("use: dog, run.", ["Dogs run."])],
    ),
    ("iwslt2017en_de", AFFIXES, "IWSLT/iwslt2017", PAIR, [("{a} cat b", ["Katze"])]),
    ("wmt16", WMT, "wmt/wmt16", PAIR, [("cat", ["pisica"])]),
    ("wmt14_processed_en_de", {}, "stas/wmt14-en-de-pre-processed", PAIR, [("cat", ["Katze"])]),
    ("wmt16newsonly", {}, "Helsinki-NLP/news_commentary", PAIR, [("cat", ["Katze"])]),
    (
        "daily_dialog",
        {"context_size": 2},
        "li2017dailydialog/daily_dialog",
        {"dialog": list("abcd"), "act": [1, 2, 3, 4], "emotion": [0, 0, 0, 6]},
        [("a<EOU>b <EOU>", ["c<EOU>"]), ("b<EOU>c <EOU>", ["d<EOU>"])],
    ),
    (
        "totto",
        {},
        "google-research-datasets/totto",
        TABLE,
        [(f"{SUBTABLE}<page_title> Cup </page_title> {SUBTABLE}", ["Ann got 4.", "It was 4."])],
    ),
    (
        "narrative_qa",
        {},
        "deepmind/narrativeqa",
        STORY,
        [("who sails? \\n tom sails.", ["tom", "he does"])],
    ),
]


def data_of(pool, args):
    return load_config(convert_rl4lms(task(datapool={"id": pool, "args": args})).sections).data


def read(data, row, purpose="prompts"):
    Path("rows.jsonl").write_text(json.dumps(row))
    return list(read_rows("data.train", "rows.jsonl", data, purpose))


@pytest.mark.parametrize("purpose", ["prompts", "demonstrations"])
@pytest.mark.parametrize(("pool", "args", "hub_id", "row", "expected"), POOLS)
def test_a_row_of_the_hub_set(pool, args, hub_id, row, expected, purpose):
    data = data_of(pool, args)
    assert data.train.name == hub_id
    template = Template(data.template or "{prompt}")
    rows = read(data, row, purpose)
    assert [(template.prompt(row), references_of(row)) for row in rows] == expected


@pytest.mark.parametrize(("pool", "args"), [entry[:2] for entry in POOLS])
@pytest.mark.parametrize("answer", [{"completion": "c d"}, {"references": ["c d"]}])
def test_standard_columns_stand_in(pool, args, answer):
    (row,) = read(data_of(pool, args), {"prompt": "a b", **answer})
    assert (row["prompt"], references_of(row)) == ("a b", ["c d"])


@pytest.mark.parametrize(
    ("source", "target", "config"),
    [("en", "ro", "ro-en"), ("de", "en", "de-en"), ("de", "fr", "fr-de")],
)
def test_wmt_names_a_pair_in_one_order(source, target, config):
    languages = {"source_language": source, "target_language": target}
    assert data_of("wmt16", WMT | languages).train.config == config


def test_a_fixed_prompt_is_also_evaluated():
    train, held_out = read_splits(
        data_of("dummy_pool", {"prompt": "go", "n_samples": 3}), "prompts"
    )
    assert list(train) == list(held_out) == [{"prompt": "go"}] * 3


def test_a_review_continues_its_prompt():
    row = pools.imdb({"text": "a b c d e f", "label": 0}, words=2)
    assert (row["prompt"], row["completion"], row["label"]) == ("a b c", " d e", 0)


def test_a_share_of_the_positive_reviews_is_kept():
    reviews = [{"text": f"review {at}", "label": str(at % 2)} for at in range(800)]
    kept = [row for review in reviews if (row := pools.imdb_seq2seq(review, share=0.25))]
    assert {row["label"] for row in kept} == {"1"}
    assert 70 < len(kept) < 130


def test_a_turn_has_its_own_labels_and_a_csv_cell_can_hold_a_list():
    (row,) = pools.daily_dialog(
        {"dialog": '["a", "b"]', "act": "[1, 2]", "emotion": [5, 6]}, context=1
    )
    assert row == {"prompt": "a", "completion": "b<EOU>", "intent": [2], "emotion": [6]}


def test_records_may_be_json_cells_and_other_questions_are_left_alone():
    cells = {"document": '{"summary": {"text": "A"}}', "question": '{"text": "B?"}'}
    row = pools.narrative_qa(cells | {"answers": '[{"text": "C"}]'})
    assert row == {"prompt": "b? \\n a", "references": ["c"]}
    assert pools.narrative_qa({"question": "Who?"}) == {"question": "Who?"}


def test_a_whole_table():
    row = TABLE | {"table": [[cell("A", True)], [cell("1")]], "highlighted_cells": [[1, 0]]}
    assert pools.totto(row, whole=True)["prompt"].startswith(
        "<table> <row> <cell> A </cell> </row> <row> <highlighted_cell> 1 <col_header> A "
        "</col_header> </highlighted_cell> </row> </table><page_title> Cup"
    )


@pytest.mark.parametrize(
    ("pool", "args", "row", "cause"),
    [
        ("commongen", {}, {"concepts": "dog run"}, "'concepts' should be a list"),
        ("imdb_seq2seq", {}, {"text": "a b", "label": "pos"}, "'label' should be 1"),
        ("daily_dialog", {"context_size": 1}, {"dialog": ["a"], "act": []}, "for each turn"),
        ("totto", {}, TABLE | {"highlighted_cells": [[5, 0]]}, "does not have"),
        ("narrative_qa", {}, {"document": "A tale"}, "'document' should have the hub set's"),
        ("imdb", {}, {"review": "a b"}, "no column 'prompt'"),
    ],
)
def test_a_faulty_row_is_named(pool, args, row, cause):
    with pytest.raises(UsageError, match=f"rows.jsonl.*{cause}"):
        read(data_of(pool, args), row)
