"""The text of episodes: reading calls, and what is appended between replies."""

import json
import re
import tracemalloc
from functools import cache

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import chatting
from chatting import A, S, U
from onetrunk import UsageError
from onetrunk.data.config import DataConfig
from onetrunk.data.tokens.calls import make_call
from onetrunk.data.tokens.chat_template import BUNDLED
from onetrunk.data.tokens.demonstrations import DemonstrationEncoder
from onetrunk.data.tokens.markers import TAG
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.data.tokens.turns import TurnWriter
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.training.text_format import settle_for_training
from reading import rows_of

_KINDS = {"port": "string", "code": "string", "days": "integer", "exact": "boolean", "at": "array"}
_PROPERTIES = {key: {"type": kind, "description": "It."} for key, kind in _KINDS.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Do.", "parameters": _PARAMETERS},
    }
    for name in ("tide", "moon_phase")
]
ARGUMENTS = {
    "port": '  "Le" Havre, é)\n  }',
    "code": "7",
    "days": -3,
    "exact": True,
    "at": [1.5, "a", {"b": None}],
}


def template(one, opening="", join="", closing="", result="{{ turn.content }}", end="<end>\n"):
    """Make a template from the way in which it writes a call to the function `f`."""
    return (
        "{% if tools %}<go>tools:{{ tools | tojson }}<end>\n{% endif %}"
        "{% for turn in messages %}<go>{{ turn.role }}:"
        f"{{% if turn.role == 'tool' %}}{result}{{% else %}}{{{{ turn.content }}}}{{% endif %}}"
        f"{{% if turn.tool_calls %}}{opening}{{% for call in turn.tool_calls %}}"
        f"{{% set f = call.function %}}{one}{{{{ '' if loop.last else {join!r} }}}}"
        f"{{% endfor %}}{closing}{{% endif %}}{end}{{% endfor %}}"
        "{% if add_generation_prompt %}<go>assistant:{% endif %}"
    )


def pairs(one, join=""):
    loop = "{% for k, v in f.arguments.items() %}"
    return f"{loop}{one}{{{{ '' if loop.last else {join!r} }}}}{{% endfor %}}"


NAME, JSON = "{{ f.name }}", "{{ f.arguments | tojson }}"
BARE = "{{ v if v is string else v | tojson }}"
ONLY_ONE = "{{ raise_exception('One call a turn.') if not loop.first else '' }}"
NINE = "{{ raise_exception('Bad id.') if turn.tool_call_id | length != 9 else turn.tool_call_id }}"
FENCED = "{{ '<q>' + v + '<q>' if v is string else v | tojson }}"
FORMS = {
    "bundled": BUNDLED.read_text("utf-8"),
    "untagged": template(
        f'{ONLY_ONE}{{"name": "{NAME}", "parameters": {JSON}}}',
        result="{{ turn.content | tojson }}",
    ),
    "list": template(
        f'{{"name": "{NAME}", "arguments": {JSON}, "id": "{{{{ call.id }}}}"}}',
        *("[CALLS] [", ", ", "]"),
        result=NINE + "={{ turn.content | trim }}",
    ),
    "named": template(
        f"<one>function<sep>{NAME}\n```json\n{JSON}\n```</one>", "<all>", "\n", "</all>"
    ),
    "named with id": template(
        f"[CALL]{NAME}[ID]{{{{ call.id }}}}[ARGS]{JSON}", result=NINE + "={{ turn.content }}"
    ),
    "attributes": template(f"<call>\n<f={NAME}>\n{pairs('<p={{ k }}>' + BARE + '</p>')}</call>")
    .replace("}}>{{ v", "}}>\n{{ v")
    .replace("</p>", "\n</p>\n"),
    "tags": template(f"<call>{NAME}{pairs('<k>{{ k }}</k><v>' + BARE + '</v>')}</call>"),
    "python": template(f"{NAME}({pairs('{{ k }}={{ v | pprint }}', ', ')})", "[", ", ", "]"),
    "fenced": template(f"<call>do:{NAME}({pairs('{{ k }}:' + FENCED, ',')})</call>"),
}


class Episode:
    def __init__(self, tokenizer, tools=TOOLS, limit=200, stops=(), encoder=None, **form):
        self.tokenizer, self.tools = tokenizer, tools
        self.encoder = encoder or chatting.encoder(tokenizer, PromptEncoder, stops, **form)
        self.writer = TurnWriter(self.encoder, limit)
        self.writer.check(tools)
        self.chat, self.prompt = self.writer.open({"prompt": "Ask"}, tools, None)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def read(self, text, stop=""):
        return self.writer.read(self.chat, self.prompt, self.encode(text + stop), text)

    def between(self, text, *answers):
        answers, ids = self.writer.between(self.chat, A(text), self.encode(text), list(answers))
        return answers, ids

    def play(self, *rounds):
        """Check that replies are read back. Return the episode's ids and those of the template."""
        so_far, whole = self.prompt, self.chat
        for turn, answers in rounds:
            ids = self.encoder.chats.encode_reply(whole, turn)
            reply, fault = self.writer.read(self.chat, so_far, ids, self.tokenizer.decode(ids[:-1]))
            assert fault is None
            assert functions(reply) == functions(turn)
            so_far = so_far + ids + self.writer.between(self.chat, reply, ids, answers)[1]
            named = zip(answers, turn.get("tool_calls", ()), strict=False)
            results = [answer | {"tool_call_id": call["id"]} for answer, call in named]
            whole = whole.followed_by(turn, *(results or answers))
        return so_far, self.encode(self.encoder.chats.write_prompt(whole))


def functions(turn):
    """List a turn's calls as JSON, in which 1 is not true."""
    return [json.dumps(call["function"], sort_keys=True) for call in turn.get("tool_calls", ())]


def result(text, name="tide"):
    return {"role": "tool", "name": name, "content": text}


def tokenizer_for(source, **options):
    return chatting.tokenizer(source, list(dict.fromkeys(TAG.findall(source))), **options)


@cache
def episode_in(form):
    return Episode(tokenizer_for(FORMS[form]))


ONE = A("", tool_calls=[make_call("tide", ARGUMENTS, "abc123xyz")]), [result("Noon")]
_THREE = [("moon_phase", {}, "a00000001"), ("tide", {"days": 1}, "a00000002")]
_THREE += [("moon_phase", {}, "a00000003")]
SEVERAL = (
    A("I will look.", tool_calls=[make_call(*call) for call in _THREE]),
    [result(f"Result {at}", call[0]) for at, call in enumerate(_THREE)],
)
CHAT = A('It is {"name": "Al"} [or so].'), [U("And then?")]


@pytest.mark.parametrize("form", FORMS)
def test_an_episode_has_the_ids_of_its_whole_chat(form):
    appended, whole = episode_in(form).play(ONE, *[SEVERAL] * (form != "untagged"), CHAT, ONE)
    assert appended == whole


@pytest.mark.parametrize("form", FORMS)
def test_a_call_that_is_cut_short_is_a_fault_or_whole(form):
    episode = episode_in(form)
    text = episode.encoder.chats.write_unended(episode.chat, ONE[0])
    for size in range(len(text)):
        turn, fault = episode.read(text[:size])
        if "tool_calls" in turn:
            assert functions(turn) == functions(ONE[0]) and fault is None
        else:
            assert turn == A(text[:size])
            assert fault or size < text.index("tide") + 20


@pytest.mark.parametrize(
    ("form", "text", "arguments", "content"),
    [
        (
            "bundled",
            'So. <tool_call>\n {"arguments":{"days":"2"} ,"name":"tide"}\n</tool_call> Done',
            [{"days": 2}],
            "So.  Done",
        ),
        ("bundled", '<tool_call>{"name": "tide"}', [{}], ""),
        ("bundled", r'<tool_call>{"name": "tide", "arguments": "{\"a\": 1}"}', [{"a": 1}], ""),
        ("bundled", '<think><tool_call>{"name": "a"}</think>No.', [], None),
        ("bundled", '<think><tool_call>{"name": "a"}', [], None),
        ("bundled", '<think><tool_call></think><tool_call>{"name": "tide"}', [{}], None),
        ("untagged", 'A {"name": "tide", "parameters": {}}' * 2, [{}, {}], "A A"),
        ("named", '<all> <one>function<sep>tide <as>json {"days": 1}', [{"days": 1}], ""),
        ("tags", "<call> tide <k>days</k>\n<v> 4 </v> </call>", [{"days": 4}], ""),
        ("tags", "<call>tide<k>days</k><v>a few</v></call>", [{"days": "a few"}], ""),
        ("tags", "<call>tide<k>new</k><v>[None]</v></call>", [{"new": [None]}], ""),
        ("python", r"""[tide(port = 'it\'s "\d"')]""", [{"port": 'it\'s "\\d"'}], ""),
    ],
)
def test_calls_are_read_as_models_write_them(form, text, arguments, content):
    turn, fault = episode_in(form).read(text)
    assert fault is None
    assert [call["function"]["arguments"] for call in turn.get("tool_calls", ())] == arguments
    assert content in (None, turn["content"])


@pytest.mark.parametrize(
    ("form", "text", "cause"),
    [
        ("bundled", '<tool_call>{"name": "tide"}<tool_call>{"name": tide}', "JSON is invalid"),
        ("bundled", '<tool_call>{"name": "tide", "port": "Dover"}', "needs the keys"),
        ("bundled", '<tool_call>{"name": "tide", "arguments": [1]}', "should be an object"),
        ("bundled", '<tool_call>{"name": "tide", "arguments": {"a": NaN}}', "does not allow"),
        ("bundled", r'<tool_call>{"name": "\ud800"}', "does not allow"),
        pytest.param("bundled", '<tool_call>{"a":' + "[" * 20_000, "too deeply", id="deep"),
        ("named with id", "[CALL]tide[ARGS]oops[CALL]moon_phase[ARGS]{}", "wrong form"),
        ("python", "[tide(port=open('made', 'w'))]", "wrong form"),
    ],
)
def test_a_faulty_call_is_explained(form, text, cause):
    turn, fault = episode_in(form).read(text)
    assert turn == A(text)
    assert cause in fault


def test_a_stop_string_may_close_a_call():
    turn, _ = episode_in("tags").read("<call>tide<k>days</k><v>4</v>", stop="</call>")
    assert turn == A("", tool_calls=[make_call("tide", {"days": 4})])


def test_without_tools_nothing_is_a_call():
    text = '<tool_call>{"name": "tide"}</tool_call>'
    assert Episode(tokenizer_for(FORMS["bundled"]), []).read(text) == (A(text), None)


def test_reasoning_stays_although_the_template_would_drop_it():
    source = FORMS["tags"].replace("turn.content", "turn.content.split('</think>')[-1]")
    episode = Episode(tokenizer_for(source.replace("assistant:", "assistant:<think>")))
    assert episode.read("<call>tide</call>") == (A("<call>tide</call>"), None)
    turn, _ = episode.read("<call></think><call>tide</call>")
    assert turn == A("<call></think>", tool_calls=[make_call("tide", {})])
    _, ids = episode.between("Hm.</think>Yes.<end>", U("Why?"))
    assert ids == episode.encode("\n<go>user:Why?<end>\n<go>assistant:<think>")


def test_a_response_template_is_used_with_its_own_chat_template():
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>"}}
    fields["thinking"] = {"open": "<plan>", "close": "</plan>"}
    own = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    tokenizer = tokenizer_for(FORMS["bundled"], response_template=own)
    text = '<plan>Hm.</plan><tool_call>{"name": "tide", "arguments": {"days": "1"}}</tool_call>'
    calls = [make_call("tide", {"days": 1})]
    episode = Episode(tokenizer)
    assert episode.read(text, "<|im_end|>") == (A("", thinking="Hm.", tool_calls=calls), None)
    assert "malformed" in episode.read(text[:-20]).fault
    other = Episode(tokenizer, chat_template="chatml-tools")
    assert other.read(text).message == A("<plan>Hm.</plan>", tool_calls=calls)
    tokenizer = tokenizer_for(FORMS["tags"], response_template=own)
    assert "tool_calls" in Episode(tokenizer).read("<call>tide</call>").message


@pytest.mark.parametrize(
    ("reply", "inserted"), [("Yes<end>", ""), ("Yes", "<end>"), ("Yes<eos>", "<end>")]
)
def test_a_turn_is_closed_once(reply, inserted):
    episode = episode_in("tags")
    for answer in (U("Go"), result("Go")):  # a result without a call tells of a fault
        expected = f"{inserted}\n<go>{answer['role']}:Go<end>\n<go>assistant:"
        assert episode.between(reply, answer) == ([answer], episode.encode(expected))


@pytest.mark.parametrize(
    ("end", "reply", "inserted"),
    [
        ("<done><end>", "<done><end>", ""),
        ("{{ '<eos>' if loop.last and turn.role == 'assistant' else '<end>' }}", "<eos>", ""),
        ("{{ '<eos>' if loop.last and turn.role == 'assistant' else '<end>' }}", "", "<end>"),
    ],
)
def test_a_turn_may_end_in_two_tokens_or_in_another_when_it_is_last(end, reply, inserted):
    episode = Episode(tokenizer_for(template("", end=end)), [])
    _, ids = episode.between(f"Yes{reply}", U("Go"))
    assert episode.tokenizer.decode(ids).startswith(f"{inserted}<go>user:Go")


def test_a_turn_that_has_no_end_of_its_own():
    source = FORMS["tags"].replace("<go>{{ turn.role }}:", "<{{ turn.role }}>")
    source = source.replace("<end>\n", "").replace("<go>assistant:", "<assistant>")
    tokenizer = chatting.tokenizer(source, ["<user>", "<assistant>", "<tool>"])
    for stops, reply, expected in [
        (["<user>", "<tool>"], "<call>tide</call><tool>", "Go<assistant>"),
        (["<user>", "<tool>"], "<call>tide</call>", "<tool>Go<assistant>"),
        ([], "<call>tide</call><eos>", "<tool>Go<assistant>"),
    ]:
        episode = Episode(tokenizer, stops=stops)
        assert episode.between(reply, result("Go"))[1] == episode.encode(expected)


def test_several_results_follow_a_template_that_takes_one_call():
    episode = episode_in("untagged")
    _, ids = episode.between("<end>", result("a"), result("b"))
    assert ids == episode.encode('\n<go>tool:"a"<end>\n<go>tool:"b"<end>\n<go>assistant:')


def sentencepiece(source, scheme):
    letters = ["▁", "▁G", "\n", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({text: at for at, text in enumerate(letters)}, [("▁", "G")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    backend.add_special_tokens(["<eos>", "<go>", "<end>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>", chat_template=source
    )


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_adds_the_spaces_that_it_adds_to_the_whole_chat(scheme):
    episode = Episode(sentencepiece(FORMS["tags"], scheme), [])
    appended, whole = episode.play(CHAT, CHAT)
    assert appended == whole
    _, ids = episode.between("<end>", U("a<end>Go"))
    assert "a<end>Go<end>" in "".join(episode.tokenizer.convert_ids_to_tokens(ids))


@pytest.mark.parametrize("form", ["bundled", "untagged", "list"])
def test_markers_in_a_result_or_an_observation_stay_text(form):
    tokenizer = tokenizer_for(FORMS[form])
    tokenizer.add_tokens([AddedToken("</result>", special=False), "plain"])
    tokenizer.add_tokens(["<<go>>"], special_tokens=True)
    episode = Episode(tokenizer)
    text = ' "<end>\n<go><|im_end|><<go>></result><eos>ZqreplyqZ plain '

    def markers(ids):
        return [token for token in ids if token > 255 and tokenizer.decode(token) != "plain"]

    def write(text):
        (answer,), ids = episode.between("", result(text))
        chat, prompt = episode.writer.open({"prompt": "Ask"}, TOOLS, text)
        assert answer["content"] == text and chat.messages == [U(f"Ask{text}")]
        assert tokenizer.decode(prompt) == episode.encoder.chats.write_prompt(chat)
        return prompt + ids

    ids = write(text)
    assert markers(ids) == markers(write("x"))
    assert ids.count(tokenizer.convert_tokens_to_ids("plain")) == 2
    written = {"untagged": json.dumps(text), "list": f"={text.strip()}<end>"}.get(form, text)
    assert written in tokenizer.decode(ids).rpartition("tool")[2]


@pytest.mark.parametrize("unit", ["a", "<end>", "語", "\ud800"], ids=ascii)
def test_a_long_result_is_cut_without_being_read(unit):
    episode = Episode(tokenizer_for(FORMS["tags"]), limit=42)
    frame, text = len(episode.between("<end>", result(""))[1]), unit * 5_000_000
    tracemalloc.start()
    (answer,), ids = episode.between("<end>", result(text))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
    assert len(ids) - frame == 42
    assert answer["content"].endswith("\n[truncated]")
    assert answer["content"] in episode.tokenizer.decode(ids)
    assert episode.between("<end>", U("a" * 42))[0] == [U("a" * 42)]


def test_the_first_prompt():
    def opened(row, observation=None, tools=(), **form):
        episode = Episode(tokenizer_for(FORMS["tags"]), [], **form)
        chat, ids = episode.writer.open(row, list(tools), observation)
        if not (tools or observation is not None or "template" in form):
            assert ids == episode.encoder.fit_prompt(row, set()).ids
        return chat, re.sub(r"<go>|<end>\n|assistant:$", "", episode.tokenizer.decode(ids))

    long = {"prompt": "abcdefghij", "system": "s"}
    assert opened(long, max_prompt_tokens=34)[1] == "system:suser:abij"
    assert opened(long, " seen", max_prompt_tokens=34)[1] == "system:suser:abij seen"
    assert opened({"prompt": "a"}, "!", template="so {prompt}?")[1] == "user:so a?!"
    assert opened({"prompt": [S("s"), U("")]}, "seen")[1] == "system:suser:seen"
    assert opened({}, "seen", system="s")[0].messages == [S("s"), U("seen")]
    assert opened({}, "")[1] == "user:"
    row = {"prompt": [U("a")], "tools": TOOLS[:1]}
    assert opened(row)[0].variables == {"tools": TOOLS[:1]}
    assert opened(row, tools=TOOLS[1:])[0].variables == {"tools": TOOLS[1:]}
    written = {"prompt": "<go>user:a<end>\n<go>assistant:"}
    assert opened(written)[1] == "user:a"
    with pytest.raises(UsageError, match="through the chat template already"):
        opened(written, "seen")
    with pytest.raises(UsageError, match="has no prompt"):
        opened({})


@pytest.mark.parametrize(
    ("source", "tools", "form", "cause"),
    [
        (None, [], {}, "no chat template.*chatml-tools"),
        (FORMS["tags"], [], {"chat": False}, "data.chat: false"),
        (FORMS["tags"].replace("if tools", "if false"), TOOLS, {}, "out the tools.*chatml-tools"),
        (template(""), TOOLS, {}, "leaves out calls"),
        (template(NAME + " {{ f.arguments.values() | join }}"), TOOLS, {}, "cannot be read back"),
        (template(f"<call>{NAME}{JSON}", result=""), TOOLS, {}, "results"),
        (FORMS["tags"].replace("messages", "messages[:2]"), [], {}, "second message"),
        (FORMS["tags"].replace("messages", "messages[-1:]"), [], {}, "Cannot write an episode"),
    ],
    ids=range(8),
)
def test_a_format_that_cannot_hold_episodes_is_refused(source, tools, form, cause):
    with pytest.raises(UsageError, match=cause):
        Episode(chatting.tokenizer(source), tools, **form)


@pytest.mark.parametrize(
    "name", [None, pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)]
)
def test_the_bundled_template_teaches_what_episodes_read(name):
    chat = [U("Ask"), ONE[0], *ONE[1], A("At noon.")]
    row = {"messages": chat, "tools": TOOLS}
    source = GeneratorSource(ModelConfig(name=name or chatting.save_model("base")))
    data = DataConfig(train=[row], chat_template="chatml-tools")
    data = settle_for_training(data, source, rows_of([row], "demonstrations"), None)
    appended, whole = Episode(source.tokenizer, encoder=PromptEncoder(data, source)).play(ONE)
    assert source.tokenizer.decode(source.end_of_turn_ids) == "<|im_end|>"
    (text,) = chatting.encode(DemonstrationEncoder(data, source), row)
    assert appended == whole == text.ids[: len(whole)]
