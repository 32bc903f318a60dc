"""From demonstrations to token ids and the slots that carry a loss."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tiny
from onetrunk import UsageError
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.demonstrations import DemonstrationEncoder
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.data.tokens.tokenise import tokenise
from onetrunk.engine.ranks.tokens import tokenise_prompts
from reading import chat, rows_of, source_of, written

MODELS = {family: tiny.model(family) for family in ("gpt2", "t5")}
MODELS["bart"] = tiny.model("bart")
MODELS["bart"].generation_config.forced_bos_token_id = tiny.BOS
WRAPS = {"gpt2": "<s> $A", "t5": "$A </s>", "bart": "<s> $A </s>"}


def table(rows, family="gpt2", tokenizer=None, **options):
    source = source_of(tokenizer or tiny.chat_tokenizer(WRAPS[family]), MODELS[family])
    encoder = DemonstrationEncoder(TextFormat(chat=False, **options), source)
    return tokenise(rows_of(rows, "demonstrations"), encoder, cache=False)


def shown(row, *args, **options):
    """Each sequence written out, with brackets around what carries a loss."""
    return [
        written(text.prompt)
        + "".join(
            written([token]) if slot in text.given else f"[{written([token])}]"
            for slot, token in enumerate(text.response)
        ).replace("][", "")
        for text in table([row], *args, **options)[0]
    ]


ROW = {"prompt": "ab", "completion": "cd"}


@pytest.mark.parametrize(
    ("family", "expected"),
    [("gpt2", "<s>ab[cd</s>]"), ("t5", "ab</s>[cd</s>]"), ("bart", "<s>ab</s>[cd</s>]")],
)
def test_a_completion_and_its_eos_carry_the_loss_with_no_second_bos(family, expected):
    assert shown(ROW, family) == [expected]
    assert shown({**ROW, "completion": "cd</s>"})[0].count("</s>") == 1


def test_a_space_in_the_template_goes_to_the_completion():
    template = "{prompt}\nTL;DR: {completion}"
    for completion in ("cd", " cd", "  cd"):
        row = {**ROW, "completion": completion}
        assert shown(row, template=template) == ["<s>ab\nTL;DR:[ cd</s>]"]
    assert shown(ROW, "t5", template=template) == ["ab\nTL;DR:</s>[cd</s>]"]


def test_only_the_assistants_turns_carry_the_loss():
    messages = {"messages": chat("hi", "oh", "why", "so", "bye")}
    assert shown(messages) == ["<s><user>hi</s><assistant>[oh</s>]<user>why</s><assistant>[so</s>]"]
    assert shown({"prompt": chat("hi", "oh", "why"), "completion": "so"}) == [
        "<s><user>hi</s><assistant>oh</s><user>why</s><assistant>[so</s>]"
    ]


def test_a_turn_ends_once_where_unk_is_eos():
    found = shown(
        {"messages": chat("a", "b", "c", "d")}, tokenizer=tiny.chat_tokenizer(unk_token="</s>")
    )
    assert found == ["<s><user>a</s><assistant>[b</s>]<user>c</s><assistant>[d</s>]"]


def test_an_encoder_decoder_learns_each_turn_from_the_turns_before():
    assert shown({"messages": chat("hi", "oh", "why", "so")}, "t5") == [
        "<s><user>hi</s><assistant>[oh</s>]",
        "<s><user>hi</s><assistant>oh</s><user>why</s><assistant>[so</s>]",
    ]


def test_a_template_that_rewrites_earlier_turns_gets_a_sequence_for_each():
    forgetful = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content if loop.last or m.role == 'user' else "
        "m.content + '.' }}</s>\n{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    tokenizer = tiny.tokenizer(chat_template=forgetful)
    assert shown({"messages": chat("a", "b", "c", "d")}, tokenizer=tokenizer) == [
        "<user>a</s>\n<assistant>[b</s>]",
        "<user>a</s>\n<assistant>b.</s>\n<user>c</s>\n<assistant>[d</s>]",
    ]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gpt2", "<s>?ser: hi\n?ssistant:[ oh</s>]\n?ser: so\n?ssistant:[ no</s>]"),
        ("t5", "?ser: hi\n?ssistant: oh\n?ser: so\n?ssistant:</s>[no</s>]"),
    ],
)
def test_a_base_model_gets_a_plain_chat_template(family, expected, caplog):
    tokenizer = tiny.tokenizer(WRAPS[family], chat_template=None)
    found = shown({"messages": chat("hi", "oh", "so", "no")}, family, tokenizer)[-1]
    assert found.replace("<unk>", "?") == expected  # the tiny vocabulary has no U or A
    assert "no chat template" in caplog.text


def test_plain_text_is_learned_whole_in_windows_of_the_context():
    assert shown("abc") == ["<s>[abc</s>]"]
    assert shown("abc", tokenizer=tiny.tokenizer("$A")) == ["a[bc</s>]"]
    assert shown("a" * 94 + "bcd") == [f"<s>[{'a' * 94}b]", "b[cd</s>]"]


def merging_tokenizer(opens_with_a_space):
    """It joins "a" and "b", as a real tokenizer joins letters across the end of a prompt."""
    tokens = ["<pad>", "</s>", "a", "b", "ab", "\n", "▁", "▁a", "▁b"]
    merges = [("a", "b"), ("▁", "a"), ("▁", "b")]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    scheme = "first" if opens_with_a_space else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


WORDS = st.text("ab \n", min_size=1, max_size=6).filter(str.strip)


@given(WORDS.filter(lambda text: text[0] != " "), WORDS, st.booleans())
def test_a_prompt_has_the_ids_of_later_use_and_the_whole_reads_as_written(prompt, reply, spaced):
    tokenizer, row = merging_tokenizer(spaced), {"prompt": prompt, "completion": reply}
    ((text,),) = table([row], tokenizer=tokenizer)
    encoder = PromptEncoder(TextFormat(), source_of(tokenizer, MODELS["gpt2"]))
    assert text.prompt == tokenise_prompts(rows_of([row]), encoder, cache=False)[0].ids
    assert text.prompt == tokenizer.encode(prompt)
    assert tokenizer.decode(text.prompt + text.response) == f"{prompt}{reply}</s>"


def test_truncation_keeps_the_cue_and_a_cut_completion_has_no_eos(caplog):
    limits = {"template": "{prompt}\nTL;DR:", "max_prompt_tokens": 11, "max_completion_tokens": 3}
    assert shown({"prompt": "abcdefg", "completion": "hijk"}, **limits) == ["<s>abc\nTL;DR:[hij]"]
    assert shown(ROW, **limits) == ["<s>ab\nTL;DR:[cd</s>]"]
    assert "shortened 1 of 1 prompts to 11" in caplog.text
    assert "shortened 1 of 1 completions to 3" in caplog.text


def test_a_long_chat_learns_each_reply_from_the_turns_that_fit():
    assert shown({"messages": chat("ab", "c", "defghijk", "l")}, max_prompt_tokens=14) == [
        "<s><user>ab</s><assistant>[c</s>]",
        "<s><user>defghijk</s><assistant>[l</s>]",
    ]


def test_rows_with_nothing_to_learn_are_dropped_and_counted(caplog):
    empty = [{**ROW, "completion": " "}, {"messages": chat("hi")}, {"text": ""}]
    assert table([*empty, ROW]).row_indices.tolist() == [3]
    assert "dropped 3 of 4 rows" in caplog.text
    with pytest.raises(UsageError, match="no row is left: dropped 3 of 3 rows"):
        table(empty)


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ("abc", {"family": "t5"}, "row 1: an encoder-decoder model cannot learn from plain text"),
        ("abc", {"template": "{prompt}:"}, "row 1: plain text has no prompt"),
        ({**ROW, "completion": "a" * 99}, {}, "row 1: .*context of 96.*max_completion_tokens"),
        ({**ROW, "completion": "\ud800"}, {"family": "t5"}, "row 1: .*surrogate"),
        (ROW, {"template": "{prompt}{completion}."}, "nothing after it"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(row, options, cause):
    with pytest.raises(UsageError, match=cause):
        table([row], **options)
