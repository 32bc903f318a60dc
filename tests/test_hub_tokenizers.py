"""What carries the loss under real tokenizers and chat templates."""

import pytest

from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.demonstrations import DemonstrationEncoder
from onetrunk.data.tokens.tokenise import tokenise
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.generator import GeneratorSource
from reading import chat, rows_of

pytestmark = pytest.mark.hub


def example(name, row, **options):
    source = GeneratorSource(ModelConfig(name=name))
    encoder = DemonstrationEncoder(TextFormat(**options), source)
    return source.tokenizer, tokenise(rows_of([row], "demonstrations"), encoder, cache=False)[0]


@pytest.mark.parametrize(
    ("name", "learned"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "Yes.<|im_end|>No.<|im_end|>"),
        ("distilbert/distilgpt2", " Yes.<|endoftext|> No.<|endoftext|>"),
    ],
)
def test_a_chat_is_one_sequence_with_the_ids_of_its_template(name, learned):
    messages = chat("Is it?", "Yes.", "Sure?", "No.")
    tokenizer, (text,) = example(name, {"messages": messages})
    whole = tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    assert text.prompt + text.response == tokenizer.encode(whole, add_special_tokens=False)
    labels = [token for slot, token in enumerate(text.response) if slot not in text.given]
    assert tokenizer.decode(labels) == learned


def test_a_templated_summary_has_the_ids_of_the_whole_text():
    row = {"prompt": "A long post. " * 50, "completion": "Short one."}
    template = "{prompt}\nTL;DR: {completion}"
    tokenizer, (text,) = example(
        "distilbert/distilgpt2", row, template=template, max_prompt_tokens=9
    )
    whole = "A long post.\nTL;DR: Short one.<|endoftext|>"
    assert text.prompt + text.response == tokenizer.encode(whole)
    assert tokenizer.decode(text.response) == " Short one.<|endoftext|>"
