"""What is drawn, what is recorded of it, and where a response ends."""

import re
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders
from torch.testing import assert_close

import plain
import tiny
from driving import rescored, step
from onetrunk.sampling.config import GenerationConfig
from onetrunk.sampling.restrictions import Restrictions, find_nucleus
from onetrunk.sampling.stops import ResponseReader

DRAWS = 6000


def allowed_probabilities(logits, temperature=1.0, min_new_tokens=0, top_k=None, top_p=None):
    ranked = sorted(enumerate((logits / temperature).exp().tolist()), key=lambda pair: -pair[1])
    ranked = [pair for pair in ranked if not (min_new_tokens and pair[0] == tiny.EOS)][:top_k]
    needed, kept = (top_p or 2) * sum(weight for _, weight in ranked), {}
    for token, weight in ranked:
        if sum(kept.values()) < needed:
            kept[token] = weight
    return {token: weight / sum(kept.values()) for token, weight in kept.items()}


@pytest.mark.rotated(at_most=3)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 1},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_new_tokens": 1},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.7, "min_new_tokens": 1},
    ],
    ids=str,
)
def test_frequencies_match_the_recorded_logprobs(make_trainer, options):
    trainer = make_trainer(generation={"max_new_tokens": 1, "stop_ids": [], **options})
    rollouts = trainer.generate(["ab"] * DRAWS)
    logits = plain.forward(trainer.model, rollouts.sequences.prompts[0], [0])[0][0]
    expected = allowed_probabilities(logits, **options)
    tokens = [response[0] for response in rollouts.completion_ids]
    recorded = rollouts.logprobs[:, 0].exp().tolist()
    assert recorded == pytest.approx([expected[token] for token in tokens], abs=1e-5)
    counts = Counter(tokens)
    for token, p in expected.items():
        assert abs(counts[token] - DRAWS * p) <= 4 * (DRAWS * p * (1 - p)) ** 0.5 + 1


def test_a_checkpoints_own_decoding_defaults_have_no_effect(make_trainer):
    model = tiny.model("gpt2")
    model.generation_config.update(
        do_sample=True, top_k=2, temperature=0.1, repetition_penalty=3.0, min_length=50
    )
    opinionated = make_trainer(model={"name": model, "tokenizer": tiny.tokenizer()}).generate()
    assert opinionated.completion_ids == make_trainer().generate().completion_ids


def test_draws_depend_on_seed_step_and_rollout(make_trainer):
    def responses(seed, steps):
        trainer = make_trainer(
            data={"train": ["ab"]},
            generation={"min_new_tokens": 10},
            optimizer={"lr": 0},
            run={"seed": seed},
        )
        for _ in range(steps):
            step(trainer)
        return [tuple(ids) for ids in trainer.generate().completion_ids]

    assert responses(0, 0) == responses(0, 0)
    assert len({*responses(0, 0), *responses(1, 0), *responses(0, 1)}) == 18


@pytest.mark.parametrize(
    "options", [{"top_k": 7}, {"top_k": 500}, {"top_p": 0.7}, {"min_new_tokens": 4}], ids=str
)
def test_the_update_renormalises_over_the_stored_set(make_trainer, saved_model, options):
    trainer = make_trainer(model={"name": saved_model("gpt2", vocab_size=600)}, generation=options)
    rollouts = trainer.generate()
    mask, outputs = rollouts.mask, rescored(trainer, rollouts.sequences, entropy=True)
    assert (rollouts.logprobs - rollouts.unrestricted_logprobs)[mask].max() > 1e-3
    assert_close(outputs.logprobs[mask], rollouts.logprobs[mask])
    assert_close(outputs.entropy[mask], rollouts.entropy[mask])
    packed = rollouts.sequences.allowed.packed
    assert packed[0, 0].nbytes <= 600 / 8
    assert rollouts.sequences.select([2, 0]).select([1]).allowed.packed is packed
    assert abs(step(trainer)["kl"]) < 1e-6


@given(st.integers(0, 999), st.sampled_from([0.1, 3, 30]), st.floats(0.01, 0.999))
def test_the_nucleus_is_found_without_a_sort(seed, spread, p):
    logits = spread * torch.randn(2, 500, generator=torch.Generator().manual_seed(seed))
    probabilities = logits.softmax(-1)
    best, ids = probabilities.double().sort(descending=True)
    expected = torch.zeros(2, 500, dtype=torch.bool).scatter_(1, ids, best.cumsum(-1) - best < p)
    assert torch.equal(find_nucleus(probabilities, p), expected)


@pytest.mark.parametrize("static", [False, True])
def test_top_p_keeps_the_token_that_crosses_the_threshold_however_far_down(static):
    top_p = Restrictions(GenerationConfig(top_p=0.7), [], 4096, static=static)
    kept = top_p(torch.tensor([[0.1, 0.5, 0.25, 0.15]]).log(), None, 0).isfinite()
    assert kept.tolist() == [[False, True, True, False]]
    assert top_p(torch.zeros(1, 4096), None, 0).isfinite().sum() == 2868  # 0.7 * 4096 = 2867.2


def test_any_declared_stop_id_ends_a_response(make_trainer):
    model = tiny.model("gpt2")
    model.generation_config.eos_token_id = tiny.ids_of("ab")
    stops = {tiny.EOS, *tiny.ids_of("abc"), tiny.TOKENS.index("<user>")}
    rollouts = make_trainer(
        model={"name": model, "tokenizer": tiny.tokenizer()},
        generation={"stop_ids": tiny.ids_of("c"), "stop": ["<user>"]},
    ).generate(["abc</s>abc"] * 300)
    for ids, finished in zip(rollouts.completion_ids, rollouts.finished.tolist(), strict=True):
        assert not stops & set(ids[:-1])
        assert finished == (ids[-1] in stops)
        assert finished or len(ids) == 10
    assert stops <= {ids[-1] for ids in rollouts.completion_ids}
    assert not rollouts.finished.all()
    assert not any(set("abc") & set(re.sub(r"<\w+>", "", text)) for text in rollouts.completions)


def test_no_response_is_shorter_than_the_minimum(make_trainer):
    generation = {"min_new_tokens": 3, "stop": ["e"]}
    rollouts = make_trainer(generation=generation).generate(["ab"] * 200)
    assert min(map(len, rollouts.completion_ids)) == 4  # three tokens, then the stop


def test_a_stop_string_ends_the_response_and_is_cut_from_its_text(make_trainer):
    free = make_trainer(generation={"stop_ids": []}).generate()
    untagged = [text.partition("<")[0] for text in free.completions]
    row, text = max(enumerate(untagged), key=lambda pair: len(pair[1]))
    stop = text[3:6]
    stopped = make_trainer(generation={"stop_ids": [], "stop": [stop]}).generate()
    assert stopped.completions[row] == text[: text.index(stop)]
    assert stopped.finished[row]
    ids = stopped.completion_ids[row]
    assert ids == free.completion_ids[row][: len(ids)] and ids[-1] == tiny.ids_of(stop)[-1]


def test_a_stop_string_may_end_inside_a_token():
    tokenizer = tiny.tokenizer(tokens=[*tiny.TOKENS, "d.e"])
    reader = ResponseReader(tokenizer, GenerationConfig(stop=["cd."]), [], True)
    response = [*tiny.ids_of("abc"), tiny.VOCABULARY]
    assert not reader.has_ended(response[:-1]) and reader.has_ended(response)
    assert reader.completion(response, "prompt") == "ab"


def test_with_pad_equal_to_eos_the_last_is_trained_on_and_an_earlier_one_is_read(make_trainer):
    model = tiny.model("llama", pad_token_id=tiny.EOS)
    torch.nn.init.normal_(model.model.embed_tokens.weight)  # a pad id starts with a zero row
    trainer = make_trainer(
        model={"name": model, "tokenizer": tiny.chat_tokenizer(pad_token="</s>")},
        data={"train": [[{"role": "user", "content": "hi"}], "so long"], "chat": False},
        method={"rollouts": 64, "batch_size": 64},
        generation={"stop_ids": [], "max_new_tokens": 4},
        optimizer={"lr": 0.01},
        rewards=[lambda completion_ids: [ids[-1] == tiny.EOS for ids in completion_ids]],
    )
    rollouts = trainer.generate()
    sequences = rollouts.sequences
    assert any(tiny.EOS in prompt for prompt in sequences.prompts)
    assert rollouts.mask.sum(-1).tolist() == [len(ids) for ids in sequences.responses]
    assert_close(rollouts.logprobs[rollouts.mask], plain.logprobs(model, sequences))
    history = [step(trainer) for _ in range(8)]
    assert history[0]["truncated"] > 0.7 and history[-1]["truncated"] < 0.2


def test_a_stop_string_is_found_after_characters_made_of_byte_tokens():
    octets = [f"<0x{value:02X}>" for value in range(256)]
    tokenizer = tiny.tokenizer(tokens=[*tiny.TOKENS, *octets])
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse()]
    )
    reader = ResponseReader(tokenizer, GenerationConfig(stop=["\n"]), [], True)
    response = [tiny.VOCABULARY + value for value in "日本語\n".encode()]
    assert reader.has_ended(response) and reader.completion(response, "a") == "日本語"


def test_a_forced_first_token_is_read_before_the_response(make_trainer):
    model = tiny.model("bart")
    model.generation_config.forced_bos_token_id = 9
    trainer = make_trainer(model={"name": model, "tokenizer": tiny.tokenizer()})
    assert all(trainer.fast_paths.values())
    rollouts = trainer.generate({"prompt": "hello"})
    (prompt,), (response,) = rollouts.sequences.prompts, rollouts.completion_ids
    assert prompt[1:] == tiny.ids_of("hello")
    logits = plain.forward(model, prompt, [9, *response])[0][1:]
    assert_close(rollouts.logprobs[0], plain.chosen(logits.log_softmax(-1), response))
