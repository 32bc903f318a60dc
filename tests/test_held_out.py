"""Which rows are held out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onetrunk import UsageError
from onetrunk.data.columns.reading import read_splits
from onetrunk.data.config import RowsConfig
from reading import chat
from sources import dataset_of, numbered, prompts, read, split

pytestmark = pytest.mark.usefixtures("offline_datasets")


@pytest.mark.parametrize(
    ("names", "held_out", "used"),
    [
        (["test", "val", "train"], False, "train"),
        (["test", "val", "train"], True, "val"),
        (["train", "test"], True, "test"),
        (["train_prefs", "test_prefs"], True, "test_prefs"),
        (["all"], False, "all"),
        (["all"], True, "all"),
    ],
)
def test_the_split_that_is_used_when_none_is_named(names, held_out, used):
    source = dict(dataset_of(**dict.fromkeys(names, 1)))
    assert prompts(read(source, held_out=held_out)) == [f"{used} 0"]


def test_neither_the_test_split_nor_trained_rows_are_held_out():
    dataset_of(train=20, test=5).save_to_disk("one")
    dataset_of(train=20, validation=20).save_to_disk("two")
    for source in ("one", {"name": "two", "split": "validation"}):
        train, held = split(source)
        assert (len(train), len(held)) == (19, 1) and held[0] not in train
    assert split("two", held_out=0)[1] is None
    assert split("two", eval=["mine"])[1] == ["mine"]


@pytest.mark.parametrize(
    ("total", "share", "size"),
    [(19, "auto", 0), (59, "auto", 2), (6000, "auto", 256), (100, 0.29, 29), (3, 0.01, 1)],
)
def test_the_size_of_the_held_out_share(total, share, size, caplog):
    train, held = read_splits(RowsConfig(train=numbered("a", total), held_out=share), "prompts")
    assert len(train) == total - size
    if size:
        assert (held.key, len(held)) == ("data.eval", size)
        assert f"split off {size} of {total} rows" in caplog.text
    else:
        assert held is None


@given(st.lists(st.text("abc", min_size=1, max_size=2), max_size=40), st.data())
def test_the_split_goes_by_prompt_and_not_by_order(texts, data):
    texts = [*texts, "x", "y"]
    train, held = split(texts, held_out=0.3)
    assert held == [text for text in texts if text in held]
    assert train == [text for text in texts if text not in held]
    assert sorted(split(data.draw(st.permutations(texts)), held_out=0.3)[1]) == sorted(held)


def test_stages_that_share_prompts_hold_out_the_same_ones():
    texts = numbered("a", 100)
    pairs = [{"prompt": chat(text), "chosen": "a", "rejected": "b"} for text in texts * 2]
    _, held = read_splits(RowsConfig(train=pairs), "pairs")
    assert {turns[0]["content"] for turns in prompts(held)} == set(split(texts)[1])


def test_one_prompt_cannot_be_split(caplog):
    assert split(["a"] * 40)[1] is None
    assert "no rows are held out" in caplog.text
    with pytest.raises(UsageError, match="leaves nothing to train on"):
        split(["a"] * 40, held_out=0.1)


def post_of(row):
    prompt = row["prompt"]
    return (prompt if isinstance(prompt, str) else prompt[0]["content"]).partition(".")[0]


def implicit_pairs(post):
    replies = [("The cat", "The dog"), ("A cat", "A dog"), ("So. It is", "So. No"), ("Yes", "No")]
    return [{"chosen": f"{post} TL;DR: {a}", "rejected": f"{post} TL;DR: {b}"} for a, b in replies]


def branching_chats(post):
    return [{"messages": chat(post, "a", question, "b")} for question in "xyzw"]


@pytest.mark.parametrize(
    ("rows_about", "purpose"), [(implicit_pairs, "pairs"), (branching_chats, "demonstrations")]
)
def test_rows_that_open_alike_are_held_out_together(rows_about, purpose):
    rows = [row for number in range(20) for row in rows_about(f"Post {number}.")]
    train, held_out = read_splits(RowsConfig(train=rows, held_out=0.25), purpose)
    assert len(held_out) == 20 and not set(map(post_of, train)) & set(map(post_of, held_out))
