"""PARENT, against ToTTo's script and sums done by hand, and the tables that it reads."""

import pytest
import torch

from measuring import refusal
from onetrunk.compat import pools
from onetrunk.scoring.rewards.config import MetricRewardConfig
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.rewards.scorer import MetricReward
from reading import rows_of


def cells(*values, is_header=False):
    return [{"value": v, "is_header": is_header, "column_span": 1, "row_span": 1} for v in values]


RECORD = {
    "table": [
        cells("Year", "Club", is_header=True),
        cells("2019", "Port Vale"),
        cells("2020", "Leeds United"),
    ],
    "highlighted_cells": [[2, 0], [2, 1]],
    "table_page_title": "Ann Lee",
    "table_section_title": "Career",
    "table_section_text": "She plays in goal.",
    "sentence_annotations": {
        "final_sentence": ["Ann Lee joined Leeds United in 2020.", "In 2020, Lee moved to Leeds."]
    },
}
# From the functions of totto_parent_eval.py, which adds 1e-8 to the divisor of F1.
TOTTO = {
    "In 2020, Ann Lee joined Leeds United from Port Vale.": 0.68397941,
    "Ann Lee plays in goal for Leeds.": 0.05452306,
    "Bob won a cup in 1999": 0.00012021,
    "": 0,
}


def scores(row, *completions, **options):
    rows = rows_of([{"prompt": "p", "references": ["a b"], **row}])
    config = MetricRewardConfig(metric="parent", **options)
    reward = MetricReward("rewards.0", config, [rows], torch.device("cpu"))
    count = len(completions)
    return reward(Samples([rows[0]] * count, list(completions), [[7]] * count, 1))


def test_parent_is_that_of_the_script_of_totto():
    expected = pytest.approx(list(TOTTO.values()), abs=2e-8)
    assert scores(pools.totto(RECORD), *TOTTO, source="raw_table") == expected
    references = RECORD["sentence_annotations"]["final_sentence"]
    assert scores(RECORD | {"references": references}, *TOTTO) == expected


def test_parent_by_hand():
    row = {"table": ["a b", "c", "d"], "references": ["a b x c y"]}
    # Of "a b x c d", the reference lacks d, c d, x c d and b x c d. The table has 1, 1, 2/3, 3/4.
    precision = (1 * 1 * (2 + 2 / 3) / 3 * (1 + 3 / 4) / 2) ** (1 / 4)
    # It lacks the reference's y, c y, x c y and b x c y, of which the table has 0, 1/2, 1/3, 1/2.
    of_reference = (1 * 2 / 2.5 * (4 / 3) / (5 / 3) * (3 / 4) / (5 / 4)) ** (1 / 4)
    recall = of_reference ** (2 / 3) * 1 ** (1 / 3)  # the reference has two cells of three
    assert scores(row, "a b x c d") == pytest.approx([2 / (1 / precision + 1 / recall)])


def test_what_is_missing_altogether_counts_a_little():
    # One word has no longer n-grams, and the reference has no word of the table.
    precision, recall = 1e-5 ** (3 / 4), 1 / 2
    found = scores({"table": ["c d"]}, "c")
    assert found == pytest.approx([2 / (1 / precision + 1 / recall)])


@pytest.mark.parametrize(
    "table",
    [
        {"name": "Blue Spice", "stars": 5, "near": None},
        {"name": "Blue Spice", "value": 5},
        [{"name": "Blue Spice", "value": 5}],
        {"name": "Blue Spice", "stars": 5, "highlighted_cells": None},
        '{"name": "Blue Spice", "stars": 5}',
        [["Blue Spice"], [5, " "]],
        [{"key": "name", "value": "Blue Spice"}, {"key": "stars", "value": "5"}],
    ],
)
def test_a_table_is_its_values(table):
    row, text = {"references": ["Blue Spice has 5 stars"]}, "The name is blue spice, with 5 stars"
    expected = scores(row | {"table": ["Blue Spice", "5"]}, text)
    assert scores(row | {"facts": table}, text, source="facts") == expected != [0]


def test_each_character_of_a_script_without_spaces_is_a_word():
    row = {"table": ["東京"], "references": ["東京は晴れ"]}
    assert scores(row, "東京は晴れ") == pytest.approx([1])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"tables": ["a"]}, "no column 'table'.*`source`.*'tables'"),
        ({"table": "name[Aromi]"}, "'table' should be a table"),
        ({"table": [["name", "Aromi"], ["area", "river"]]}, "may be keys or values"),
        ({"table": {"name": ""}}, "'table' has no value"),
        (RECORD | {"highlighted_cells": [[9, 0]]}, "'highlighted_cells' should list"),
    ],
)
def test_a_row_without_a_table_is_refused_at_the_start(row, cause):
    with refusal("rewards.0 cannot use ") as error:
        scores(row)
    error.match(cause)
