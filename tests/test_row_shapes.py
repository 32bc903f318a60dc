"""From rows as people write them to the standard columns."""

from copy import deepcopy

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from onetrunk import UsageError
from onetrunk.data.columns.purposes import demonstration_kind
from onetrunk.data.columns.reading import read_rows
from onetrunk.data.columns.table import references_of
from onetrunk.data.config import DataConfig, RowsConfig
from reading import chat

SYSTEM = {"role": "system", "content": "Be brief."}
SHOWN = "demonstrations"


def normal(item, purpose="prompts", templated=False, **options):
    before = deepcopy(item)
    config = DataConfig(train=[item], **{"template": "{prompt}" if templated else None, **options})
    (row,) = read_rows("data.train", config.train, config, purpose)
    assert item == before
    return row


def pair(chosen, rejected, prompt=None, **options):
    item = {"chosen": chosen, "rejected": rejected} | ({"prompt": prompt} if prompt else {})
    row = normal(item, "pairs", **options)
    return row["prompt"], row["chosen"], row["rejected"]


def replies(*texts):
    return chat(*texts, first=1)


def test_a_bare_item_depends_on_the_purpose():
    assert normal("a", columns={"prompt": "question"}) == {"prompt": "a"}
    assert normal(chat("a", "b")) == {"prompt": chat("a", "b")}
    assert normal("a", SHOWN) == {"text": "a"}
    assert normal(chat("a", "b"), SHOWN, columns={"text": "body"})["messages"] == chat("a", "b")


def test_columns_are_added_to_the_original_ones():
    item = {"pair": {"en": "a", "de": ["b", 7]}, "x.y": 1.5, "note": None}
    columns = {"prompt": ["en", "pair.en"], "references": "pair.de", "completion": ["note", "x.y"]}
    gained = {"prompt": "a", "references": ["b", "7"], "completion": "1.5"}
    assert normal(item, columns=columns) == item | gained
    assert normal(item, columns={"prompt": "pair.de.0"})["prompt"] == "b"
    assert pair("a", "b", "p", columns={"chosen": "rejected", "rejected": "chosen"}) == tuple("pba")


def test_markers_go_with_their_whitespace_from_the_ends_only():
    item = {
        "prompt": " a TL;DR: b\nTL;DR: ",
        "completion": "TL;DR:  c ",
        "references": [" TL;DR: TL;DR: d", " e "],
        "note": "TL;DR:",
    }
    expected = {"prompt": " a TL;DR: b", "completion": "c ", "references": ["d", " e "]}
    assert normal(item, strip=["TL;DR:"]) == item | expected
    assert normal(chat("a TL;DR:"), strip=["TL;DR:"])["prompt"] == chat("a")


@pytest.mark.parametrize(
    "item",
    [
        {"messages": [SYSTEM, *chat("ab", "c")]},
        {"messages": [SYSTEM, *chat([{"type": "text", "text": "ab"}], "c")]},
        {
            "system": SYSTEM["content"],
            "conversations": [{"from": "human", "value": "ab"}, {"from": "gpt", "value": "c"}],
        },
    ],
)
def test_a_chat_gives_a_prompt_and_a_completion(item):
    gained = {"messages": [SYSTEM, *chat("ab", "c")], "prompt": [SYSTEM, *chat("ab")]}
    assert normal(item) == item | gained | {"completion": "c"}


def test_a_chat_that_is_open_or_has_its_own_prompt_is_not_split():
    turns = chat("a", "b", "c")
    assert normal({"messages": turns}) == {"messages": turns, "prompt": turns}
    item = {"prompt": "mine", "messages": chat("a", "b")}
    assert normal(item) == item


@pytest.mark.parametrize("columns", [{}, {"completion": "completion"}])
@pytest.mark.parametrize("completion", [replies("b", "c", "d"), chat("a", "b", "c", "d")])
def test_a_completion_of_several_messages_makes_a_chat(completion, columns):
    row = normal({"prompt": chat("a"), "completion": completion}, SHOWN, columns=columns)
    assert (row["prompt"], row["messages"]) == (chat("a"), chat("a", "b", "c", "d"))
    assert isinstance(row.get("completion", ""), str)


def test_alpaca():
    item = {"instruction": "Add.", "input": "{1} 2", "output": 3}
    assert normal(item) == item | {"prompt": chat("Add.\n\n{1} 2"), "completion": "3"}
    assert normal(item, templated=True)["prompt"] == "Add.\n\n{1} 2"
    item |= {"input": "", "system": SYSTEM["content"], "history": [["a", "b"]]}
    assert normal(item)["prompt"] == [SYSTEM, *chat("a", "b", "Add.")]
    assert normal(item, columns={"prompt": "instruction"})["prompt"] == "Add."


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("The film was", " great", " grim"),
        ("The film was", "  great", " \nbad"),
        ("The", " film", " film was"),
        ("The", " same", " same"),
        ("", "Good film", "Goodness"),
        ("\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", " I do", " I do not"),
        ("Human: a\n\nAssistant:", " b\n\nHuman: c\n\nAssistant: d", " "),
    ],
)
def test_the_prompt_is_taken_out_of_whole_texts(prompt, chosen, rejected):
    assert pair(prompt + chosen, prompt + rejected) == (prompt, chosen, rejected)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.text("ab \n"), st.text("ab \n"), st.text("ab \n"))
def test_whole_texts_lose_nothing_and_are_cut_between_words(opening, one, other):
    prompt, chosen, rejected = pair(opening + one, opening + other)
    assert (prompt + chosen, prompt + rejected) == (opening + one, opening + other)
    if prompt:
        assert chosen[0].isspace() and rejected[0].isspace() and not prompt[-1].isspace()


def test_pairs_of_chats():
    good, bad = chat("a", "b", "c", "good"), chat("a", "b", "c", "bad")
    expected = (chat("a", "b", "c"), "good", "bad")
    assert pair(good, bad) == pair(good, bad, "a") == pair(good, bad, good[:-1]) == expected
    assert pair(good[1:], bad[1:], chat("a")) == expected
    assert pair(good[-1:], bad[-1], good[:-1]) == expected
    assert pair(good, bad, "a", templated=True) == ("a", "good", "bad")
    assert pair(good, bad, "a", columns={"prompt": "prompt"}) == ("a", "good", "bad")


def test_a_prompt_column_that_was_not_named_is_pointed_out(caplog):
    normal({"prompt": "a", "chosen": "Yes", "rejected": "No"}, "pairs")
    assert not caplog.text
    normal({"query": "a", "chosen": "Yes", "rejected": "No"}, "pairs")
    assert "data.columns.prompt" in caplog.text and "query" in caplog.text


EVERYTHING = {"prompt": "p", "completion": "c", "messages": chat("a", "b"), "text": "t", "x": "x"}


@pytest.mark.parametrize(
    ("item", "columns", "kind", "learned"),
    [
        (EVERYTHING, {}, "messages", chat("a", "b")),
        (EVERYTHING, {"text": "x"}, "text", "x"),
        (EVERYTHING, {"completion": "x"}, "completion", "x"),
        ({"messages": chat("a", "b"), "x": "x"}, {"completion": "x"}, "completion", "x"),
        ({"instruction": "a", "output": "b", "text": "t"}, {}, "completion", "b"),
        ({"instruction": "a", "output": "b", "text": "t"}, {"text": "text"}, "text", "t"),
        ({"prompt": "p", "completion": "", "references": ["r"]}, {}, "completion", ""),
        ({"prompt": "p", "completion": replies("c")}, {}, "completion", "c"),
        ({"prompt": "p", "references": ["r", "s"], "chosen": "c"}, {}, "completion", "r"),
        ({"prompt": "p", "references": [], "chosen": "c"}, {}, "completion", "c"),
        ({"chosen": "a b", "rejected": "a c"}, {}, "completion", " b"),
        ({"prompt": "p", "text": "t"}, {}, "text", "t"),
    ],
)
def test_what_a_demonstration_teaches(item, columns, kind, learned):
    row = normal(item, SHOWN, columns=columns)
    assert (demonstration_kind(row), row[kind]) == (kind, learned)


def test_text_stands_in_for_a_prompt():
    assert normal({"text": "t"})["prompt"] == "t"
    assert normal({"instruction": "a", "x": "t"}, columns={"text": "x"})["prompt"] == "t"


def test_the_nulls_that_arrow_pads_with_are_not_values():
    turns = [{**chat("a")[0], "name": "Al"}, *replies("b")]
    items = [{"messages": turns}, {"text": "t"}, {"prompt": "p", "completion": "c"}]
    blank = dict.fromkeys(["messages", "text", "prompt", "completion"])
    config = RowsConfig(train=Dataset.from_list([blank | item for item in items]))
    rows = read_rows("data.train", config.train, config, SHOWN)
    assert list(rows) == [normal(item, SHOWN) for item in items]


def test_references():
    row = {"references": ["r"], "completion": "c", "chosen": "w", "a": {"n": 7, "all": ["x", 1]}}
    assert references_of(row) == ["r"]
    assert references_of(row | {"references": []}) == ["c"]
    assert references_of({"chosen": "w"}) == ["w"] and references_of({}) == []
    assert references_of(row, "a.n") == ["7"] and references_of(row, "a.all") == ["x", "1"]
    with pytest.raises(UsageError, match="Did you mean 'chosen'"):
        references_of(row, "chosn")


@pytest.mark.parametrize(
    ("item", "purpose", "columns", "cause"),
    [
        ({"a": 1, "b": {"c": 2}}, "prompts", {}, r"data\.columns\.prompt\. .* are: a, b\.c"),
        ({"title": "a"}, "prompts", {"prompt": "titel"}, "Did you mean 'title'"),
        ({"prompt": 7}, "prompts", {}, "a prompt should be text"),
        ({"prompt": []}, "prompts", {}, "'role' and 'content'"),
        ({"prompt": None, "text": "t"}, "prompts", {}, "'prompt' is null"),
        ([{"role": "User ", "content": "a"}], "prompts", {}, "should be written 'user'"),
        ([{"from": "bing", "value": "a"}], "prompts", {}, "unknown speaker 'bing'"),
        (chat("a" * 99, [{"type": "image"}]), "prompts", {}, "found .*image"),
        ({"instruction": "a", "history": ["bc"]}, "prompts", {}, "'history' should be"),
        ({"prompt": "p", "references": ["a", None]}, "prompts", {}, "'references' should be"),
        ({"prompt": "p", "completion": None}, "prompts", {}, "'completion' is null"),
        ({"prompt": "p"}, SHOWN, {}, r"data\.columns\.completion"),
        ({"text": "t"}, SHOWN, {"prompt": "text"}, "no column 'completion'"),
        ({"body": "t"}, SHOWN, {}, r"data\.columns\.text"),
        ({"text": None}, SHOWN, {}, "'text' is null"),
        ({"prompt": "p", "completion": None, "text": "t"}, SHOWN, {}, "'completion' is null"),
        ({"prompt": "p", "x": None}, SHOWN, {"completion": "x"}, "'x' is null"),
        ({"instruction": "p", "output": None}, SHOWN, {}, "'output' is null"),
        ({"prompt": "p", "completion": True}, SHOWN, {}, "should be text or a number"),
        ({"prompt": "p", "completion": float("nan")}, SHOWN, {}, "found nan"),
        ({"prompt": "p", "completion": chat("a")}, SHOWN, {}, "its role is 'user'"),
        ("a", "pairs", {}, "needs the columns chosen and rejected"),
        ({"prompt": "p", "chosen": "a"}, "pairs", {}, r"data\.columns\.rejected"),
        ({"chosen": "a", "rejected": None}, "pairs", {}, "'rejected' is null"),
        ({"prompt": None, "chosen": "a", "rejected": "b"}, "pairs", {}, "'prompt' is null"),
        ({"chosen": chat("a", "b"), "rejected": "c"}, "pairs", {}, "the other is not"),
        ({"chosen": chat("a", "b"), "rejected": chat("c", "d")}, "pairs", {}, "the same prompt"),
        ({"chosen": chat(*"abc"), "rejected": chat(*"abd")}, "pairs", {}, "end with an assistant"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(item, purpose, columns, cause):
    with pytest.raises(UsageError, match=f"^data.train, row 1: .*{cause}"):
        normal(item, purpose, columns=columns)


_TEXTS = st.text("a ", max_size=3)
_CHATS = st.builds(lambda texts, at: chat(*texts, first=at), st.lists(_TEXTS), st.integers(0, 1))
_NAMES = st.sampled_from(
    [
        *("prompt", "completion", "references", "chosen", "rejected", "messages", "text"),
        *("conversations", "instruction", "input", "output", "system", "history"),
    ]
)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.dictionaries(_NAMES, _TEXTS | _CHATS | st.sampled_from([None, 7, {}]), max_size=4),
    st.sampled_from(["prompts", SHOWN, "pairs"]),
)
def test_any_row_is_refused_or_has_what_its_purpose_needs(item, purpose):
    try:
        row = normal(item, purpose)
    except UsageError:
        return
    needed = {
        "prompts": {"prompt"},
        "pairs": {"prompt", "chosen", "rejected"},
        SHOWN: {demonstration_kind(row)},
    }
    assert needed[purpose] <= row.keys()
    assert all(isinstance(row.get(name, ""), str) for name in ("completion", "chosen", "rejected"))


def test_a_template_of_other_columns_needs_no_prompt():
    assert normal({"title": "a", "body": 7}, template="{title}: {body}")["prompt"] == "a\n7"


def test_with_the_standard_name_as_the_last_candidate_its_stand_ins_apply():
    columns = {"completion": ["label", "completion"]}
    assert normal({"prompt": "a", "references": ["b"]}, SHOWN, columns=columns)["completion"] == "b"
