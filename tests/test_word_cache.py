"""Encoding by words gives the ids of encoding whole texts."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors, trainers

from onetrunk.data.tokens.word_cache import WordCache

PARTS = [*"ab.1' \n\t\0é\u0301語\xa0", " ", " ", " ", " ab", "'s", "<s>"]
_DRAW = random.Random(0)
TEXTS = ["".join(_DRAW.choices(PARTS, k=_DRAW.randrange(12))) for _ in range(2000)]


def byte_level(**options):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False} | options)


def split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, byte_level(use_regex=False)])


@pytest.mark.parametrize(
    ("splitter", "strips", "is_used"),
    [
        (byte_level(), False, True),
        (byte_level(add_prefix_space=True), False, True),
        (split_by(r" ?\p{L}+|\d| ?[^\s\p{L}\d]+\n*|\s+(?!\S)|\s+"), False, True),
        (split_by(r"[a-z ]+|."), False, False),
        (byte_level(use_regex=False), False, False),
        (byte_level(), True, False),
    ],
)
def test_the_ids_are_the_backends(splitter, strips, is_used):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    special = [AddedToken("<s>", rstrip=strips), "</s>"]
    options = {"special_tokens": special, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(TEXTS, trainers.BpeTrainer(show_progress=False, **options))
    ends = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    cache = WordCache(backend)
    for wrapped in (False, True):
        expected = [backend.encode(text, add_special_tokens=wrapped).ids for text in TEXTS]
        assert cache.encode(TEXTS, wrapped) == expected
    assert cache._is_exact == is_used


def test_a_splitter_that_joins_symbols_across_a_space_is_not_used():
    backend = Tokenizer(models.BPE({"a": 0}, []))
    backend.pre_tokenizer = split_by(r"\s?\p{L}+|\s?\p{P}+|\s?\d+|\s?\n")
    assert not WordCache(backend)._is_exact
