import re

import pytest
from pydantic import Field

from onetrunk.config.keys import all_keys
from onetrunk.core.config_base import Section
from tools import fields, reference


def test_the_page_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `make reference`"


def test_every_key_is_under_its_section():
    sections = dict(re.findall(r"^## `(\w+)`(.*?)(?=^## |\Z)", reference.page(), re.S | re.M))
    repeats = {("data", "eval"), ("evaluation", "generation")}
    keys = [key for key in all_keys() if key[1:] and key[:-1] not in repeats]
    assert [key for key in keys if f"| `{'.'.join(key[1:])}` |" not in sections[key[0]]] == []


@pytest.mark.parametrize(
    "row",
    [
        "| `lora.rank` | integer > 0 | 16 |",
        "| `top_p` | number > 0 and ≤ 1 |  |",
        "| `before_training` | true or false | true |",
        "| `min_new_tokens` | integer ≥ 0 | 0 |",
        "| `samples_per_prompt` | integer > 0 | 1; 8 for `grpo`, `rft`; 4 for `rloo` |",
        "| `dpo`, `kto` | 5e-06 | 2e-05 | 5e-05 | `linear` |",
    ],
)
def test_types_bounds_and_defaults_come_from_the_schema(row):
    assert row in reference.page()


class Undescribed(Section):
    size: int = Field(1, gt=0)


def test_a_key_without_a_docstring_is_an_error():
    with pytest.raises(LookupError, match=r"Undescribed\.size"):
        fields.meaning(Undescribed, "size")
