"""From rows to the token ids of prompts."""

import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import tiny
from onetrunk import UsageError
from onetrunk.core.template import Template
from onetrunk.data.columns.reading import read_rows
from onetrunk.data.config import DataConfig, TextFormat
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.engine.ranks.tokens import tokenise_prompts
from reading import chat, rows_of, source_of, written

TOKENIZER = tiny.chat_tokenizer()
MODELS = {True: tiny.model("gpt2"), False: tiny.model("t5")}


def encoded(row, tokenizer=TOKENIZER, causal=True, **options):
    """The prompt's tokens, written out."""
    encoder = PromptEncoder(TextFormat(chat=False, **options), source_of(tokenizer, MODELS[causal]))
    (prompt,) = tokenise_prompts(rows_of([row]), encoder, cache=False)
    return written(prompt.ids)


def test_there_is_one_bos_in_text_and_in_chat():
    assert encoded("hi") == encoded("<s>hi") == "<s>hi"
    assert encoded(chat("hi")) == "<s><user>hi</s><assistant>"
    assert encoded("hi", tiny.tokenizer("$A")) == "hi"


def test_a_closing_eos_is_for_encoders_only():
    tokenizer = tiny.tokenizer("<s> $A </s>")
    assert encoded("hi", tokenizer, causal=False) == "<s>hi</s>"
    assert encoded("hi", tokenizer, causal=True) == "<s>hi"


def test_a_closing_assistant_turn_is_continued():
    assert encoded(chat("hi", "oh")) == "<s><user>hi</s><assistant>oh"


def test_training_evaluation_and_later_use_see_the_same_ids(make_trainer):
    rows = [{"text": "some long article"}]
    data = {"train": rows, "eval": rows, "columns": {"prompt": "text"}, "template": "{prompt}:"}
    trainer = make_trainer(data=data)
    expected = trainer.tokenizer.from_pretrained(trainer.save()).encode("some long article:")
    assert trainer.generate().sequences.prompts[0] == expected
    assert trainer.generate(rows).sequences.prompts[0] == expected
    assert trainer._training._evaluator.prompts[0].ids == expected


@pytest.mark.parametrize(
    ("side", "kept"), [("auto", "abcd"), ("end", "abcd"), ("start", "ghij"), ("middle", "abij")]
)
def test_truncation_keeps_the_template(side, kept, caplog):
    options = {"template": "so {prompt}\nTL;DR:", "max_prompt_tokens": 15, "truncate": side}
    assert encoded("abcdefghij", **options) == f"<s>so {kept}\nTL;DR:"
    assert "shortened 1 of 1 prompts" in caplog.text


def test_without_a_template_truncation_keeps_both_ends():
    assert encoded("say: abcdefghijklm\nTL;DR:", max_prompt_tokens=15) == "<s>say: ab\nTL;DR:"


def test_a_chat_loses_old_turns_before_any_text_and_never_its_markers():
    turns = chat("abcdefghijklmnop", "no", "why so?")
    assert encoded(turns, max_prompt_tokens=20) == "<s><user>why so?</s><assistant>"
    assert encoded(turns, max_prompt_tokens=8) == "<s><user>who?</s><assistant>"


@given(st.text("abc ", min_size=1), st.text("xyz", min_size=1), st.integers(10, 40))
def test_any_fields_are_cut_to_the_limit_and_no_further(prompt, title, limit):
    options = {"template": "{title}.{prompt}TL;DR:", "max_prompt_tokens": limit}
    found = encoded({"prompt": prompt, "title": title}, **options)
    short_title, short_prompt = re.fullmatch(r"<s>(.+)\.(.+)TL;DR:", found).groups()
    assert title.startswith(short_title) and prompt.startswith(short_prompt)
    length = len(short_title) + len(short_prompt) + 8
    assert min(limit - 1, len(title) + len(prompt) + 8) <= length <= limit


@given(st.text("abc ", min_size=1).filter(str.strip), st.integers(10, 30), st.data())
def test_a_cut_keeps_the_template_and_the_side_that_is_asked_for(prompt, limit, data):
    side = data.draw(st.sampled_from(["start", "middle", "end"]))
    prompt *= 3
    found = encoded(prompt, template="x{prompt}TL;DR:", max_prompt_tokens=limit, truncate=side)
    room = limit - 8
    head = {"start": 0, "middle": room // 2, "end": room}[side]
    kept = prompt[:head] + prompt[len(prompt) - room + head :] if len(prompt) > room else prompt
    assume(kept.strip())
    assert found == f"<s>x{kept}TL;DR:"


_LITERALS = st.text("a {}:!\n", max_size=5)


@given(_LITERALS, _LITERALS, _LITERALS, _LITERALS, _LITERALS)
def test_braces_in_a_template_and_in_its_values_are_text(before, between, after, one, other):
    escaped = [text.replace("{", "{{").replace("}", "}}") for text in (before, between, after)]
    template = Template("{}{{a}}{}{{b}}{}".format(*escaped))
    assert template.prompt({"a": one, "b": other}) == before + one + between + other + after


@pytest.mark.parametrize(
    "template", ["{title}.{prompt} {completion}", "{Title}.{PROMPT} {Completion}"]
)
@pytest.mark.parametrize("spelt", [str.lower, str.upper])
def test_places_and_columns_match_in_any_case(template, spelt):
    row = {spelt("title"): "a", spelt("prompt"): "b", spelt("completion"): "c"}
    config = DataConfig(train=[row], template=template)
    rows = read_rows("data.train", config.train, config, "prompts")
    (prompt,) = tokenise_prompts(
        rows, PromptEncoder(config, source_of(TOKENIZER, MODELS[True])), cache=False
    )
    assert written(prompt.ids) == "<s>a.b"


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ("", {}, "the prompt is empty"),
        (" \n", {}, "the prompt is empty"),
        ("abc", {"template": "{prompt}TL;DR:", "max_prompt_tokens": 7}, "leave no room"),
        ({"prompt": "a", "title": "b"}, {"template": "{titel}"}, "Did you mean 'title'"),
        ({"prompt": "a", "title": None}, {"template": "{title}"}, "is null here"),
        (chat("hi"), {"template": "{prompt}"}, "this one is a chat"),
        ({"body": "a"}, {}, "no column 'prompt'"),
        ({"prompt": 7}, {}, "should be text"),
        ([{"who": "human", "said": "hi"}], {}, "'role' and 'content'"),
        ([{"role": "User ", "content": "hi"}], {}, "should be written 'user'"),
        ("a\ud800", {}, "surrogate"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(row, options, cause):
    with pytest.raises(UsageError, match=f"data.train, row 1: .*{cause}"):
        encoded(row, **options)


@pytest.mark.parametrize(("family", "fits"), [("gpt2", 85), ("bart", 95)])
def test_the_context_can_be_filled_and_not_exceeded(make_trainer, family, fits):
    forced = {"min_new_tokens": 10}  # 96 positions, one of which goes to a special token
    trainer = make_trainer(family, data={"train": ["a" * fits]}, generation=forced)
    assert trainer.generate().mask.all()
    with pytest.raises(UsageError, match=r"data\.eval, row 2: .* context of 96"):
        make_trainer(family, data={"eval": ["a", "a" * (fits + 1)]})


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_tokenizer_larger_than_the_model_is_refused(make_trainer, family):
    tokenizer = tiny.tokenizer(tokens=[*tiny.TOKENS, "!"])
    with pytest.raises(UsageError, match=r"Set model\.tokenizer"):
        make_trainer(family, model={"tokenizer": tokenizer}, data={"train": ["oh!"]})
