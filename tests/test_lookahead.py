"""Texts that are tokenised in a batch get the ids that they get alone."""

from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import tiny
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens import tokenise
from onetrunk.data.tokens.classifier_inputs import PairEncoder
from onetrunk.data.tokens.demonstrations import DemonstrationEncoder
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.data.tokens.tokenise import BatchTokenizer
from reading import chat, rows_of, source_of

_PIECES = ["a", "The", " cat", " ", "  ", "\n", "é", "日本", "🙂", "</s>", "<s>", "<|endoftext|>"]
_TEXTS = st.lists(st.sampled_from(_PIECES), max_size=8).map("".join)
_HUB = ["distilbert/distilgpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]

model_of = cache(tiny.model)


@cache
def tokenizer_of(name):
    return AutoTokenizer.from_pretrained(name) if name in _HUB else tiny.tokenizer(name)


@pytest.mark.parametrize(
    "name", ["$A", "<s> $A </s>", *(pytest.param(name, marks=pytest.mark.hub) for name in _HUB)]
)
@given(texts=st.lists(_TEXTS, max_size=5), splits_special=st.booleans())
def test_a_batch_has_the_ids_of_the_tokenizers_own_calls(name, texts, splits_special):
    tokenizer = tokenizer_of(name)
    tokenizer.split_special_tokens = splits_special
    batched, alone = BatchTokenizer(tokenizer), BatchTokenizer(tokenizer)
    for way in ("bare", "wrapped", "target"):
        tokenizer(
            ["a", "a a a a a"], padding=bool(tokenizer.pad_token), truncation=True, max_length=3
        )
        batched.prepare((way, text) for text in texts)
        for text in texts:
            assert getattr(batched, f"{way}_ids")(text) == getattr(alone, f"{way}_ids")(text)


def test_a_tokenizer_with_code_of_its_own_is_not_bypassed():
    tokenizer = tiny.tokenizer()

    class Reversing(type(tokenizer)):
        def encode(self, text, **options):
            return super().encode(text[::-1], **options)

    tokenizer.__class__ = Reversing
    tokens = BatchTokenizer(tokenizer)
    tokens.prepare([("bare", "ab")])
    assert tokens.bare_ids("ab") == tiny.ids_of("ba")


def encoder_for(purpose, family, **options):
    form, tokenizer = TextFormat(chat=False, **options), tiny.chat_tokenizer()
    if purpose == "pairs":
        return PairEncoder(form, tokenizer, 96, lambda _ids: None, keep_ties=True)
    kind = PromptEncoder if purpose == "prompts" else DemonstrationEncoder
    return kind(form, source_of(tokenizer, model_of(family)))


KINDS = pytest.mark.parametrize(
    ("purpose", "family"),
    [("prompts", "gpt2"), ("demonstrations", "gpt2"), ("demonstrations", "t5"), ("pairs", None)],
)
_WORDS = st.text("abc ", max_size=20).map("a{}".format)
_ITEMS = st.fixed_dictionaries(
    {"prompt": _WORDS | _WORDS.map(chat), "chosen": _WORDS, "rejected": _WORDS}
)


@KINDS
@settings(max_examples=15)
@given(items=st.lists(_ITEMS, min_size=1, max_size=7), limit=st.sampled_from([None, 9]))
def test_a_table_holds_what_each_row_gives_alone(purpose, family, items, limit):
    rows = rows_of(items, purpose)
    batched, alone = (encoder_for(purpose, family, max_prompt_tokens=limit) for _ in range(2))
    with patch.object(tokenise, "_BATCH_ROWS", 3):
        table = tokenise.tokenise(rows, batched, cache=False)
    assert list(table) == [alone.encode(row, set()) for row in rows]


@KINDS
def test_rows_that_need_no_cut_are_not_tokenised_one_by_one(purpose, family):
    rows = rows_of(tiny.PAIRS, purpose)
    encoder = encoder_for(
        purpose, family, template="so {prompt}: {completion}", max_prompt_tokens=70
    )
    with patch.object(
        BatchTokenizer, "_encode_one", autospec=True, side_effect=BatchTokenizer._encode_one
    ) as alone:
        tokenise.tokenise(rows, encoder, cache=False)
    assert {call.args[2] for call in alone.call_args_list} == {""}
