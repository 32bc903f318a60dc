"""Rows are tokenised once, and never served ids that something else would give."""

import os
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import tiny
from onetrunk import UsageError
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.data.tokens.tokenise import tokenise
from reading import chat, rows_of, source_of

MODEL = tiny.model("gpt2")
ROWS = ["abcdefgh", "so", chat("hi")]


def table(rows=ROWS, tokenizer=None, cache=True, new_tokens=0, **options):
    source = source_of(tokenizer or tiny.chat_tokenizer(), MODEL)
    encoder = PromptEncoder(
        TextFormat(**{"max_prompt_tokens": 7, "chat": False, **options}), source, new_tokens
    )
    return tokenise(rows_of(rows), encoder, cache)


def entries():
    return list(Path(os.environ["ONETRUNK_CACHE"]).glob("tokens/*"))


def test_a_second_run_maps_the_ids_and_repeats_the_counts(monkeypatch, caplog):
    first = list(table())
    monkeypatch.delattr(PromptEncoder, "encode")
    again = table()
    assert list(again) == first and isinstance(again.ids, np.memmap)
    assert caplog.text.count("shortened 1 of 3 prompts") == 2


@pytest.mark.parametrize(
    "change",
    [
        {"rows": ["abcdefgz", *ROWS[1:]]},
        {"rows": ROWS[::-1]},
        {"max_prompt_tokens": 8},
        {"truncate": "start"},
        {"tokenizer": tiny.chat_tokenizer("$A")},
        {"tokenizer": tiny.chat_tokenizer(tokens=[*tiny.SPECIAL, *tiny.TOKENS[:5:-1]])},
        {"tokenizer": tiny.tokenizer(chat_template="{{ messages[0].content }}")},
    ],
)
def test_whatever_changes_the_ids_changes_the_entry(change):
    before = list(table())
    assert list(table(**change)) == list(table(**change, cache=False)) != before
    assert len(entries()) == 2


def test_cached_ids_are_still_checked_against_the_context():
    table()
    with pytest.raises(UsageError, match=r"row 1: .*context of 96"):
        table(new_tokens=90)


def test_cached_ids_are_still_checked_against_the_vocabulary():
    rows = ["abcde", "z", "abc"]
    table(rows)
    smaller = tiny.model("gpt2", vocab_size=tiny.TOKENS.index("z"))
    encoder = PromptEncoder(
        TextFormat(max_prompt_tokens=7, chat=False), source_of(tiny.chat_tokenizer(), smaller)
    )
    with pytest.raises(UsageError, match=r"row 2: the tokenizer gives id"):
        tokenise(rows_of(rows), encoder, cache=True)
    assert len(entries()) == 1


def test_ids_that_are_written_in_pieces_are_the_same(monkeypatch):
    expected = list(table(cache=False))
    monkeypatch.setattr("onetrunk.data.tokens.table._HELD_IDS", 2)
    assert list(table()) == list(table(cache=False)) == expected


def test_a_disk_that_fills_while_ids_are_written_costs_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(
        "onetrunk.data.tokens.table.copyfileobj", Mock(side_effect=OSError("No space left"))
    )
    assert list(table()) == list(table(cache=False))
    assert "not cached" in caplog.text and not entries()
    assert "shortened 1 of 3 prompts" in caplog.text


@pytest.mark.parametrize("kept_bytes", [0, 50, -8])
def test_a_damaged_entry_is_made_again(kept_bytes):
    expected = list(table(cache=False))
    assert not entries()
    table()
    file = entries()[0] / "ids.npy"
    whole = file.read_bytes()
    file.write_bytes(whole[:kept_bytes])
    assert list(table()) == expected and file.read_bytes() == whole


@pytest.mark.parametrize("name", ["ids.npy", "part_edges.npy", "row_indices.npy"])
def test_an_entry_is_checked_by_its_content(name):
    expected = list(table())
    whole = (file := entries()[0] / name).read_bytes()
    file.write_bytes(whole[:128] + bytes(len(whole) - 128))
    assert list(table()) == expected and file.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_a_warning(monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("ONETRUNK_CACHE", "file")
    assert list(table()) == list(table(cache=False))
    assert "not cached" in caplog.text
