"""Chat templates on a tokenizer of bytes, and what a chat is scored as."""

import json
from functools import cache
from itertools import groupby, product

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tiny
from onetrunk import UsageError
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.demonstrations import DemonstrationEncoder
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.generator import GeneratorSource
from reading import rows_of

TEMPLATE = (
    "{% if tools %}<go>tools:{{ tools | tojson }}<end>{% endif %}"
    "{% for turn in messages %}<go>{{ turn.role }}:{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}"
    "!{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant:{% endif %}"
)
_PORT = {"port": {"type": "string", "description": "Where."}}
_PARAMETERS = {"type": "object", "properties": _PORT, "required": ["port"]}
_TIDE = {"name": "tide", "description": "Tide table", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _TIDE}]


def _speaker(role, **always):
    return lambda content, **more: {"role": role, "content": content, **always, **more}


S, U, A = map(_speaker, ("system", "user", "assistant"))
T = _speaker("tool", tool_call_id="abcdefghi", name="tide")


def call(as_text=False, **arguments):
    function = {"name": "tide", "arguments": json.dumps(arguments) if as_text else arguments}
    return [{"type": "function", "id": "abcdefghi", "function": function}]


def forms_of(messages):
    """Yield a chat with content as text or parts, and with arguments as a mapping or JSON."""
    for as_null, as_parts, as_text in product((False, True), repeat=3):
        turns = []
        for turn in messages:
            text = turn["content"] or ""
            turn = turn | {"content": [{"type": "text", "text": text}] if as_parts else text}
            for given in turn.get("tool_calls", ()):
                turn["tool_calls"] = call(as_text, **given["function"]["arguments"])
                turn["content"] = None if as_null else turn["content"]
            if "reasoning_content" in turn:
                turn["thinking"] = turn["reasoning"] = turn["reasoning_content"]
            turns.append(turn)
        yield turns


def tokenizer(template=TEMPLATE, tags=("<go>", "<end>", "<think>", "</think>"), **options):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<eos>", *tags])
    options = {"eos_token": "<eos>", "pad_token": "<pad>", "chat_template": template} | options
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def model():
    sizes = {"vocab_size": 400, "max_position_embeddings": 8192, "num_hidden_layers": 1}
    return tiny.model("llama", **sizes, pad_token_id=256, eos_token_id=257, bos_token_id=None)


def save_model(folder, template=TEMPLATE):
    model().save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


_shared_model = cache(model)


def encoder(tokens, kind=DemonstrationEncoder, stops=(), **form):
    _shared_model().generation_config.eos_token_id = tokens.convert_tokens_to_ids(list(stops))
    source = GeneratorSource(ModelConfig(name=_shared_model(), tokenizer=tokens))
    return kind(TextFormat(**form), source)


def encode(encoding, row, purpose="demonstrations"):
    (row,) = rows_of([row], purpose)
    encoding.content(row)
    try:
        return encoding.encode(row, set())
    except UsageError as error:
        raise UsageError(f"row 1: {error}") from error


def runs_of(text):
    """Split a sequence into its stretches of ids, each with whether it carries a loss."""
    slots = zip([False] * len(text.prompt) + text.loss_mask, text.ids, strict=True)
    return [(scored, [i for _, i in run]) for scored, run in groupby(slots, lambda slot: slot[0])]


def scored_turns(encoding, row):
    """Return the ids before each stretch that carries a loss, and that stretch."""
    turns = []
    for text in encode(encoding, row):
        before = []
        for scored, ids in runs_of(text):
            turns += [(before, ids)] * scored
            before = before + ids
    return turns


def show(tokens, texts):
    """Write each sequence out, with brackets around what carries a loss."""
    return [
        "".join(
            f"[{tokens.decode(ids)}]" if on else tokens.decode(ids) for on, ids in runs_of(text)
        )
        for text in texts
    ]
