"""Real models and tokenizers from the hub."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

import onetrunk
from driving import step
from onetrunk import recipes
from onetrunk.config.load import load_config
from onetrunk.model.network.anatomy import first_ordinary_id
from onetrunk.model.network.classifier import probe_ids
from onetrunk.sampling.config import GenerationConfig
from onetrunk.sampling.stops import ResponseReader

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("all_threads")]

GPT2, T5 = "distilbert/distilgpt2", "google-t5/t5-small"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def openings(name):
    lines = (recipes.path("sentiment").parent / "data" / name).read_text().splitlines()
    return [json.loads(line)["prompt"] for line in lines]


TRAIN, HELD_OUT = openings("review_openings.jsonl"), openings("review_openings_held_out.jsonl")


def five_words(completions):
    return [max(1 - abs(len(text.split()) - 5) / 8, 0) for text in completions]


def speaks_to_the_reader(completions):
    return [float("you" in chat[0]["content"].lower()) for chat in completions]


def chats(texts):
    system = {"role": "system", "content": "Reply."}
    return [[system, {"role": "user", "content": text}] for text in texts]


JOBS = {
    "t5": {
        "model": {"name": T5},
        "data": {"train": TRAIN, "eval": HELD_OUT, "template": "summarize: {prompt}"},
        "method": {"name": "ppo", "rollouts": 32, "update_epochs": 1, "kl": {"coef": 0.005}},
        "generation": {"max_new_tokens": 20},
        "rewards": [five_words],
        "optimizer": {"lr": 3e-4},
        "run": {"steps": 16},
    },
    "smollm": {
        "model": {"name": SMOLLM, "lora": {"rank": 8}},
        "data": {"train": chats(TRAIN), "eval": chats(HELD_OUT)},
        "method": {"name": "ppo", "rollouts": 16, "update_epochs": 1, "kl": {"coef": 0.01}},
        "generation": {"max_new_tokens": 8},
        "rewards": [speaks_to_the_reader],
        "optimizer": {"lr": 1e-3},
        "run": {"steps": 12},
    },
}


@pytest.mark.full
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("is_control", [False, True], ids=["trained", "control"])
def test_it_learns_a_function_reward_and_a_control_does_not(name, is_control):
    metrics = onetrunk.train(JOBS[name] | ({"optimizer": {"lr": 0}} if is_control else {})).metrics
    before, after = metrics[0]["eval/initial/reward"], metrics[-1]["eval/reward"]
    assert ((after - before) / (1 - before) >= 0.5) != is_control


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.full) for name in JOBS), "sentiment"]
)
def test_real_models_take_every_fast_path(name):
    flags = "--method.rollouts 3 --method.batch_size 2 --generation.max_new_tokens 6"
    trainer = onetrunk.Trainer(load_config(JOBS.get(name, name), flags.split()))
    assert all(trainer.fast_paths.values())
    metrics = step(trainer)
    assert abs(metrics["kl"]) < 1e-3 and metrics["sampler_gap"] < 1e-3


@pytest.mark.parametrize(
    ("name", "continues", "expected"),
    [(GPT2, True, " good film"), (T5, True, " good film"), (T5, False, "good film")],
)
def test_a_continuation_keeps_its_leading_space(name, continues, expected):
    tokenizer = AutoTokenizer.from_pretrained(name)
    reader = ResponseReader(tokenizer, GenerationConfig(), [tokenizer.eos_token_id], continues)
    response = [*tokenizer.encode(" good film", add_special_tokens=False), tokenizer.eos_token_id]
    assert reader.completion(response, "a") == expected


def test_a_stop_string_may_span_the_bytes_of_a_character():
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    reader = ResponseReader(tokenizer, GenerationConfig(stop=["🎬"]), [], True)
    response = tokenizer.encode("cut🎬")
    assert len(response) > 2
    assert not any(reader.has_ended(response[:end]) for end in range(1, len(response)))
    assert reader.has_ended(response) and reader.completion(response, "a") == "cut"


@pytest.mark.parametrize("name", [GPT2, T5, SMOLLM])
def test_fast_paths_are_checked_on_tokens_of_text(name):
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(name))
    ids = [token for token in probe_ids(model, 9) if token != model.config.eos_token_id]
    assert not AutoTokenizer.from_pretrained(name).added_tokens_decoder.keys() & ids
    assert min(ids) > first_ordinary_id(model) > 0
