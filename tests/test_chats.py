"""How a conversation becomes tokens: whole messages, their targets, and what is refused."""

import pytest
from datasets import Dataset

import chatting
from chatting import TEMPLATE, TOOLS, A, S, T, U, call
from onetrunk import UsageError
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.classifier_inputs import PairEncoder
from onetrunk.data.tokens.demonstrations import DemonstrationEncoder, PreferenceEncoder
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.data.tokens.tokenise import tokenise
from reading import rows_of

KINDS = {
    "demonstrations": DemonstrationEncoder,
    "pairs": PreferenceEncoder,
    "prompts": PromptEncoder,
}
ASKED = "<go>user:q<end><go>assistant:"
CALLED = '!tide{"port": "x"}<end>'
CUTTING = TEMPLATE.replace("turn.content", "turn.content.split('</think>')[-1]")


def cued(text, template=TEMPLATE):
    return template.replace("assistant:{% endif", f"assistant:{text}{{% endif")


def shown(row, source=TEMPLATE, purpose="demonstrations", **form):
    tokenizer = chatting.tokenizer(source)
    encoder = chatting.encoder(tokenizer, KINDS[purpose], **form)
    row = {"messages": row} if isinstance(row, list) else row
    return chatting.show(encoder.tokenizer, chatting.encode(encoder, row, purpose))


def classified(row, template=TEMPLATE, context=999):
    tokenizer = chatting.tokenizer(template)
    encoder = PairEncoder(TextFormat(), tokenizer, context, lambda _: None, keep_ties=False)
    return [tokenizer.decode(text.ids) for text in chatting.encode(encoder, row, "pairs")]


_FLAT = '{"name": "tide", "arguments": {"port": "x"}}'


@pytest.mark.parametrize(
    "turn",
    [
        A(None, tool_calls=call(port="x")),
        A("", tool_calls=call(as_text=True, port="x")),
        {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"port": "x"}}]},
        {"from": "function_call", "value": _FLAT},
        {"role": "tool_call", "content": _FLAT},
    ],
)
@pytest.mark.parametrize(
    "template", [TEMPLATE, TEMPLATE.replace("arguments | tojson", "arguments")]
)
def test_a_call_is_learned_in_whatever_form_it_comes(turn, template):
    assert shown([U("q"), turn, {"from": "observation", "value": "6"}, A("six")], template) == [
        f"{ASKED}[{CALLED}]<go>tool:6<end><go>assistant:[six<end>]"
    ]


def test_arrows_null_keys_go_and_a_null_argument_stays():
    items = [
        {"messages": [U("q"), A(None, tool_calls=call(**a))]} for a in ({"port": "x"}, {"n": 1})
    ]
    encoder = chatting.encoder(chatting.tokenizer())
    table = tokenise(rows_of(Dataset.from_list(items), "demonstrations"), encoder, cache=False)
    assert chatting.show(encoder.tokenizer, table[0]) == [f"{ASKED}[{CALLED}]"]
    assert "null" in shown([U("q"), A(None, tool_calls=call(port=None))])[0]


def test_content_parts_reach_a_template_that_reads_them():
    parts = [{"type": "text", "text": text} for text in "ab"]
    reading = TEMPLATE.replace(
        "{{ turn.content }}", "{% for p in turn.content %}{{ p.text }};{% endfor %}"
    )
    assert shown([U("q"), A(parts)], reading) == ["<go>user:q;<end><go>assistant:[a;b;<end>]"]
    assert shown([U("q"), A(parts)]) == [f"{ASKED}[ab<end>]"]


_ALWAYS_EMPTY = TEMPLATE.replace(
    "{{ turn.content", "{{ '<think></think>' if turn.role == 'assistant' }}{{ turn.content"
)
_THOUGHT = "<think>so</think>4"


@pytest.mark.parametrize(
    ("template", "turn", "expected"),
    [
        (CUTTING, A(_THOUGHT), f"[{_THOUGHT}<end>]"),
        (CUTTING, A("4", thinking="so"), "[<think>\nso\n</think>\n\n4<end>]"),
        (cued("<think>", CUTTING), A(_THOUGHT), "<think>[so</think>4<end>]"),
        (cued("<think>\n"), A(_THOUGHT), "<think>\n[so</think>4<end>]"),
        (cued("<think>"), A("4"), "<think>[</think>\n\n4<end>]"),
        (cued("<think></think>"), A("4"), "<think></think>[4<end>]"),
        (cued("<think></think>"), A("<think>\n</think>4"), "<think></think>[4<end>]"),
        (cued("()"), A("(4)"), "()[(4)<end>]"),
        (_ALWAYS_EMPTY, A("4"), "[<think></think>4<end>]"),
        (_ALWAYS_EMPTY, A(_THOUGHT), f"[{_THOUGHT}<end>]"),
    ],
)
def test_the_target_follows_the_generation_prompt_with_one_thought_block(template, turn, expected):
    assert shown([U("q"), turn], template) == [ASKED + expected]


def test_greetings_replies_in_a_row_and_weights():
    assert shown([A("hi"), U("q"), A("a"), A("b", weight=0), A("c")]) == [
        f"<go>assistant:hi<end>{ASKED}[a<end>]<go>assistant:b<end><go>assistant:[c<end>]"
    ]
    assert shown([U("q"), A("a"), A("b")], purpose="prompts") == [ASKED]
    row = {"prompt": [U("q"), A("a"), U("r")], "completion": [A("b"), A("c")]}
    assert "[a" not in shown(row)[0]


@pytest.mark.parametrize(("label", "count"), [(False, 0), ("false", 0), (True, 1), (0, 1)])
def test_a_row_labelled_bad_is_not_imitated(label, count):
    assert len(shown({"prompt": "q", "completion": "a", "label": label})) == count


def test_a_turn_without_an_end_of_its_own_ends_where_the_model_stops():
    bare = TEMPLATE.replace("<end>", "")
    assert shown([U("q"), A("a")], bare)[0].endswith("[a<eos>]")
    assert shown([U("q"), A("a")], bare, stops=["<go>"])[0].endswith("[a<go>]")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [U("q"), A("a")]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"prompt": [U("q")], "completion": [A("a")]},
        {"prompt": "q", "completion": "a"},
        {"instruction": "q", "output": "a"},
    ],
)
@pytest.mark.parametrize("purpose", ["demonstrations", "prompts"])
def test_the_chat_columns_reach_the_template(row, purpose):
    template = "{{ mood }}{{ pace }}" + TEMPLATE.replace("tools | tojson", "tools[0].function.name")
    columns = {"system": "s", "tools": TOOLS, "chat_template_kwargs": {"mood": "A"}}
    form = {"system": "other", "chat_template_kwargs": {"mood": "X", "pace": "B"}}
    (text,) = shown(row | columns, template, purpose, **form)
    assert text.startswith(f"AB<go>tools:tide<end><go>system:s<end>{ASKED}")
    assert shown(row, template, purpose, **form)[0].startswith("XB<go>system:other<end><go>user")


@pytest.mark.parametrize(
    ("prompt", "form", "expected"),
    [
        ("q", {}, ASKED),
        (ASKED, {}, ASKED),
        ("q", {"chat": False}, "q"),
        ("q", {"chat": False, "system": "s"}, "s\n\nq"),
        ("q", {"template": "{prompt}:"}, "q:"),
        ("a", {"template": "{prompt}q", "chat": True}, ASKED.replace(":q", ":aq")),
    ],
)
def test_when_a_text_prompt_is_a_users_turn(prompt, form, expected):
    assert shown({"prompt": prompt}, purpose="prompts", **form) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "chosen": [A(None, tool_calls=call(port="x"))], "rejected": "no"},
        {"messages": [U("q"), A(None, tool_calls=call(port="x"))], "rejected_response": "no"},
        {"chosen": [U("q"), A("", tool_calls=call(port="x"))], "rejected": [U("q"), A("no")]},
    ],
)
def test_a_pair_compares_whole_replies(row):
    assert shown(row, purpose="pairs") == [f"{ASKED}[{CALLED}]", f"{ASKED}[no<end>]"]
    assert classified(row) == [ASKED + CALLED, f"{ASKED}no<end>"]
    assert '"port": "x"' in classified(row, template=None)[0]


@pytest.mark.parametrize("template", [TEMPLATE, CUTTING])
def test_the_sides_of_a_pair_may_differ_over_several_turns(template):
    row = {"prompt": [U("q")], "chosen": [A(_THOUGHT), U("r"), A("b")], "rejected": [A("c")]}
    assert shown(row, template, "pairs") == [
        f"{ASKED}[{_THOUGHT}<end>]<go>user:r<end><go>assistant:[b<end>]",
        f"{ASKED}[c<end>]",
    ]


def test_a_classifier_reads_reasoning_that_its_template_cuts():
    row = {"prompt": "q", "chosen": _THOUGHT, "rejected": "4"}
    assert classified(row, CUTTING) == [f"{ASKED}{_THOUGHT}<end>", f"{ASKED}4<end>"]


def test_a_long_chat_loses_its_oldest_turns():
    turns = [S("s"), U("old" * 9), A("a"), U("newer"), A("b"), U("q")]
    kept = f"<go>system:s<end><go>user:newer<end><go>assistant:b<end>{ASKED}"
    assert shown({"prompt": turns}, purpose="prompts", max_prompt_tokens=60) == [kept]
    pair = {"prompt": turns, "chosen": "y", "rejected": "n"}
    assert classified(pair, context=60)[0] == f"{kept}y<end>"
    rounds = [turn for n in "12" for turn in (A(None, tool_calls=call(port="x")), T(n))]
    assert shown({"prompt": [U("q"), *rounds]}, purpose="prompts", max_prompt_tokens=70) == [
        f"{ASKED}{CALLED}<go>tool:2<end><go>assistant:"
    ]


def test_a_template_gets_the_runs_date():
    dated = "{{ strftime_now('%-d %b %Y') }}" + TEMPLATE
    assert shown({"prompt": "q"}, dated, "prompts", date="2020-03-04") == [f"4 Mar 2020{ASKED}"]


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        (
            [U("q"), T("6"), A("a")],
            TEMPLATE.replace("in messages", "in messages if turn.role != 'tool'"),
            "text of message 2, whose role is 'tool'",
        ),
        (
            [U("q"), A("a", tool_calls=call() * 2)],
            TEMPLATE.replace("turn.tool_calls or []", "(turn.tool_calls or [])[:1]"),
            "call of 'tide'",
        ),
        (
            {"messages": [U("q"), A("a")], "tools": TOOLS},
            TEMPLATE.replace("if tools", "if false"),
            "'tools'",
        ),
        ({"messages": [U("q"), A("a")], "tools": ["tide"]}, TEMPLATE, "JSON schemas"),
        (
            {"messages": [U("q"), A("a")], "chat_template_kwargs": {"tokenize": 1}},
            TEMPLATE,
            "cannot set",
        ),
        ([U("q"), A("a", reasoning="so")], TEMPLATE, "reasoning"),
        ([U("q"), A(_THOUGHT)], cued("<think></think>"), "Turn thinking on"),
        ([U("q"), A("a", weight=0.5)], TEMPLATE, "should be 0 or 1"),
        ([U("q"), A("a", tool_calls=[{"id": "1"}])], TEMPLATE, "a function's 'name'"),
    ],
)
def test_what_would_vanish_is_refused_with_its_row(row, template, cause):
    with pytest.raises(UsageError, match=f"row 1: .*{cause}"):
        shown(row, template)


def test_rejected_messages_are_a_whole_chat():
    chosen, rejected = ([U("q"), A(first), U("and"), A("z")] for first in "ab")
    found = shown({"messages": chosen, "rejected_messages": rejected}, purpose="pairs")
    assert found == shown({"chosen": chosen, "rejected": rejected}, purpose="pairs")


def test_a_call_keeps_its_own_weight_after_a_remark():
    called = {"role": "function_call", "content": _FLAT, "weight": 0}
    apart = {"role": "assistant", "content": "", "tool_calls": _FLAT, "weight": 0}
    assert shown([U("q"), A("a"), called]) == shown([U("q"), A("a"), apart])


def test_tools_are_refused_where_the_prompt_is_plain_text():
    with pytest.raises(UsageError, match="only a chat template can write"):
        shown({"prompt": "q", "tools": TOOLS}, purpose="prompts", chat=False)
