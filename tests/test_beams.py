"""Greedy decoding and beam search."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch

import plain
import tiny
from onetrunk.core.types import Prompt
from onetrunk.sampling.beams import _Search
from onetrunk.sampling.config import GenerationChanges, GenerationConfig
from onetrunk.scoring.evaluation.responses import respond

pytestmark = pytest.mark.rotated

STOPS = [tiny.EOS, *tiny.ids_of("xyz.")]


def responses(trainer, **options):
    prompts = [Prompt({"prompt": text}, trainer.tokenizer.encode(text)) for text in tiny.PROMPTS]
    generation = GenerationConfig(**{"temperature": 0, "stop_ids": STOPS, **options})
    found = respond(trainer._training.runner, prompts, generation, seed=0)
    return [prompt.ids for prompt in prompts], found.samples.completion_ids


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "t5", "bart"])
@pytest.mark.parametrize(
    "options",
    [{}, {"beams": 3}, {"beams": 4, "length_penalty": 0.3, "min_new_tokens": 2}],
    ids=["greedy", "beams", "short-beams"],
)
def test_the_responses_are_those_of_transformers(make_trainer, saved_model, family, options):
    model = plain.load(saved_model(family))
    theirs = {key.replace("beams", "num_beams"): value for key, value in options.items()}
    prompts, found = responses(make_trainer(family), max_new_tokens=8, **options)
    for prompt, response in zip(prompts, found, strict=True):
        ids = torch.tensor([prompt])
        generated = model.generate(
            ids,
            attention_mask=ids * 0 + 1,
            max_new_tokens=8,
            eos_token_id=STOPS,
            use_cache=False,
            **theirs,
        )
        assert (
            response
            == generated[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
        )


def test_as_many_beams_as_tokens_find_the_likeliest_response(make_trainer, saved_model):
    model, size = plain.load(saved_model("gpt2")), tiny.VOCABULARY
    (prompt, *_), (found, *_) = responses(make_trainer(), max_new_tokens=2, beams=size)
    ids = torch.tensor([[*prompt, token] for token in range(size)])
    logprobs = model(ids).logits[:, -2:].log_softmax(-1)
    means = {(a,): logprobs[0, 0, a] for a in STOPS}
    for a, b in product(set(range(size)) - set(STOPS), range(size)):
        means[a, b] = (logprobs[0, 0, a] + logprobs[a, 1, b]) / 2
    assert tuple(found) == max(means, key=means.get)


def test_a_stop_counts_only_among_as_many_candidates_as_there_are_beams():
    reader = SimpleNamespace(has_ended=lambda response: response[-1] in (0, 1))
    search = _Search(GenerationConfig(temperature=0, beams=2), reader)
    search.extend([(-1.0, 0, 0), (-2.0, 0, 7), (-3.0, 0, 1), (-4.0, 0, 8)])
    assert search.finished == [(-1.0, [0])]
    assert (search.beams, search.logprobs) == ([[7], [8]], [-2.0, -4.0])


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_beams_do_not_depend_on_the_batch_and_end_at_stop_strings(make_trainer, family):
    options = {"max_new_tokens": 9, "beams": 3, "stop_ids": []}
    whole = responses(make_trainer(family), **options)[1]
    token = next(token for ids in whole for token in ids[:-1] if token >= len(tiny.SPECIAL))
    together, alone = (
        responses(make_trainer(family, memory=memory), stop=[tiny.TOKENS[token]], **options)[1]
        for memory in ({}, {"sampling_tokens": 1})
    )
    assert together == alone != whole
    assert all(token not in ids[:-1] for ids in together)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"temperature": 0.7, "top_k": 5}),
        ({"top_k": None}, {"temperature": 0.7}),
        ({"temperature": 0}, {"temperature": 0}),
        ({"beams": 2}, {"temperature": 0, "beams": 2}),
    ],
)
def test_evaluation_changes_only_what_it_names(changes, expected):
    base = GenerationConfig(max_new_tokens=9, temperature=0.7, top_k=5)
    found = GenerationChanges(**dict(GenerationChanges(**changes))).applied_to(base)
    assert found == GenerationConfig(max_new_tokens=9, **expected)
