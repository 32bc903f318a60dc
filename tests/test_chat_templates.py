"""Every chat template that the trl package ships, with plain, long, tool and reasoning chats."""

import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

import chatting
from chatting import TOOLS, A, S, T, U, call
from onetrunk import UsageError

(TRL,) = find_spec("trl").submodule_search_locations
TEMPLATES = sorted(Path(TRL, "chat_templates").glob("*.jinja"))

CHATS = {
    "plain": {"messages": [U("Ask1"), A("Say1")]},
    "multi-turn": {"messages": [S("Rule"), U("Ask1"), A("Say1"), U("Ask2"), A("Say2")]},
    "tool": {
        "messages": [U("Ask1"), A(None, tool_calls=call(port="Say0")), T("Result"), A("Say1")],
        "tools": TOOLS,
    },
    "call": {"messages": [U("Ask1"), A(None, tool_calls=call(port="Say0"))]},
    "reasoning": {
        "messages": [U("Ask1"), A("Say1", reasoning_content="Say0")],
        "chat_template_kwargs": {"enable_thinking": True, "thinking": True},
    },
}
# Each cause, with a text that plain transformers has to lose or fail on for the refusal to stand.
CAUSES = {
    "refuses these messages": None,
    "leaves out the row's 'tools'": "Tide table",
    "leaves out the call": "Say0",
    "leaves out the text .* 'tool'": "Result",
    "leaves out the text .* 'system'": "Rule",
    "leaves out this reply's reasoning": "Say0",
    "closes the thought block": None,
}
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


def reference(tokenizer, row, messages, cued=False):
    """The text from transformers, given the messages in the first form that the template reads."""
    options = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
    wanted = re.findall(r"Ask\d|Say[12]", str(messages))
    for written in chatting.forms_of(messages):
        try:
            text = tokenizer.apply_chat_template(
                written, tokenize=False, add_generation_prompt=cued, **options
            )
        except Exception:
            continue
        if all(word in text for word in wanted) and "{'" not in text:
            yield text


def check(tokenizer, row):
    """Check a row's sequences, and say how they relate to the template's finished turns."""
    messages, outcome = row["messages"], "exact"
    try:
        encoder = chatting.encoder(tokenizer)
        turns = chatting.scored_turns(encoder, row)
    except UsageError as error:
        (cause,) = (cause for cause in CAUSES if re.search(f"row 1: .*{cause}", str(error)))
        texts = list(reference(tokenizer, row, messages))
        if cause == "refuses these messages":
            assert not any("Say0" in text or "Say0" not in str(row) for text in texts), error
        elif CAUSES[cause]:
            assert not texts or CAUSES[cause] not in texts[0], error
        return f"refused: {cause}"
    places = [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
    assert len(turns) == len(places)
    for at, (prompt, reply) in zip(places, turns, strict=True):
        cued = reference(tokenizer, row, messages[:at], cued=True)
        assert prompt in [tokenizer.encode(text, add_special_tokens=False) for text in cued]
        before, text = tokenizer.decode(prompt), tokenizer.decode(reply)
        words = re.findall(r"Say\d|Ask\d|Result|Rule", text)
        assert words == sorted(re.findall(r"Say\d", str(messages[at]))), text
        assert reply[-1] in encoder._chats.end_of_turn_ids, text
        assert reply.count(reply[-1]) == 1, text
        turn = before[max(map(before.rfind, ("Ask", "Result"))) :] + text
        assert turn.count("<think>") <= turn.count("</think>") <= 1, turn
        finished = list(reference(tokenizer, row, messages[: at + 1]))
        # Some templates leave the end of the last turn to the trainer.
        if not any(whole.startswith(before + text) for whole in finished):
            body = text.removesuffix(tokenizer.decode(reply[-1:]))
            is_unended = any(whole.rstrip() == before + body.rstrip() for whole in finished)
            assert any(body[body.rindex("Say") :] in whole for whole in finished), text
            if not is_unended:
                outcome = "reconciled"
            elif outcome == "exact":
                outcome = "exact, with an end added"
    return outcome


@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.full)])
def test_a_chat_is_scored_as_its_template_writes_it_or_is_refused(every):
    """With -s, it prints the counts."""
    counts = Counter()
    for file in TEMPLATES[::every]:
        template = file.read_text("utf-8")
        tokenizer = chatting.tokenizer(template, re.findall(TAG, template), bos_token="<bos>")
        for kind, row in CHATS.items():
            try:
                counts[kind, check(tokenizer, row)] += 1
            except Exception as error:
                error.add_note(f"{file.name}, {kind}")
                raise
    print(f"{len(TEMPLATES[::every])} templates", *sorted(counts.items()), sep="\n")
    assert len(TEMPLATES) > 100
    assert not any(kind == "plain" and "refused" in outcome for kind, outcome in counts)
