"""A long text that is cut gets the ids of the whole one, without being encoded whole."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from onetrunk.data.config import TextFormat
from onetrunk.data.tokens import rendering
from onetrunk.data.tokens.classifier_inputs import ClassifierEncoder
from onetrunk.data.tokens.demonstrations import DemonstrationEncoder

_DRAW = random.Random(0)
WORDS = ["".join(_DRAW.choices("abcdé猫1", k=_DRAW.randint(1, 6))) for _ in range(1800)]
PROSE = " ".join(WORDS)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


class Model:
    response_continues_prompt, context, start_ids = True, None, ()
    generation_defaults = GenerationConfig

    def __init__(self):
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet)
        backend.train_from_iterator([PROSE, *["a" * 8] * 500], trainer)
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE
        )


@pytest.fixture(scope="module")
def model():
    return Model()


def encode_each_way(model, text, side):
    limits = {"max_prompt_tokens": 40, "max_completion_tokens": 12, "truncate": side}
    form = TextFormat(chat=False, **limits)
    roles = ("user", "assistant", "user", "assistant")
    chat = [{"role": role, "content": text} for role in roles]
    lessons = DemonstrationEncoder(form, model)
    plain = DemonstrationEncoder(TextFormat(max_completion_tokens=12), model)
    found = [lessons.encode({"prompt": text, "completion": text}, set())]
    found += [lessons.encode({"messages": chat}, set()), plain.encode({"text": text}, set())]
    for reader in (form, TextFormat(chat=False, truncate=side)):
        classifier = ClassifierEncoder(reader, model.tokenizer, 64)
        found += [classifier.ids({"prompt": prompt}, text, set()) for prompt in (text, chat[:3])]
    return found


@pytest.mark.parametrize(
    ("text", "side"),
    [(PROSE, "start"), (PROSE, "middle"), ("".join(WORDS), "end"), ("a" * 9003, "middle")],
    ids=["start", "middle", "no spaces", "one letter"],
)
def test_the_kept_ids_are_those_of_the_whole_text(model, monkeypatch, text, side):
    monkeypatch.setattr(rendering, "_MARGIN", 16)  # so that a few pages are a long text
    assert rendering.is_long(text, 64)
    abridged = encode_each_way(model, text, side)
    monkeypatch.setattr(rendering, "_MARGIN", 10**9)
    assert abridged == encode_each_way(model, text, side)


def test_the_tokenizer_sees_little_of_a_long_text(model, monkeypatch):
    sizes, encode = [], PreTrainedTokenizerFast._encode_plus

    def measured(tokenizer, text, **options):
        sizes.append(len(text))
        return encode(tokenizer, text=text, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", measured)
    encode_each_way(model, PROSE * 100, "middle")
    assert 1000 < max(sizes) < 10_000
