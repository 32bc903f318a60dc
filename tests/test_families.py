"""Every family, in every way to train, from loading to the saved model."""

import logging

import pytest
import torch
from torch.testing import assert_close

import plain
import tiny
from driving import rescored, step, weights
from onetrunk import UsageError

pytestmark = pytest.mark.rotated

CASES = [(family, way) for family in tiny.FAMILIES for way in tiny.WAYS] + [
    pytest.param(family, way, marks=() if way == "top_layers" else pytest.mark.full)
    for family in tiny.OTHER_FAMILIES
    for way in tiny.WAYS
]


@pytest.mark.rotated(at_most=6)
@pytest.mark.parametrize(("family", "way"), CASES)
def test_trains_exactly_on_the_fast_paths(make_trainer, saved_model, family, way):
    # Small pieces, so that the prompts, the head and each batch are all split.
    trainer = make_trainer(family, way, memory={"micro_batch_tokens": 64, "head_tokens": 5})
    is_seq2seq = trainer.model.config.is_encoder_decoder
    expected = {"chunked_head", "kv_cache"}
    expected |= set() if is_seq2seq else {"chunked_prefill", "trimmed_last_block"}
    if way == "top_layers":
        expected |= {"frozen_blocks", "frozen_encoder"} if is_seq2seq else {"frozen_blocks"}
    expected |= trainer.fast_paths.keys() & {"packing"}  # test_packing.py knows where it applies
    assert trainer.fast_paths == dict.fromkeys(expected, True)
    if trainer.model._supports_sdpa and family != "gemma2":
        assert trainer.model.config._attn_implementation == "sdpa"
    start = weights(trainer)

    history = [step(trainer) for _ in range(4)]

    assert abs(history[0]["kl"]) < 1e-4
    assert max(metrics["sampler_gap"] for metrics in history) < 1e-4
    trainable = {f"policy.model.{n}" for n, p in policy_parameters(trainer) if p.requires_grad}
    moved = {name for name, now in weights(trainer).items() if not torch.equal(now, start[name])}
    assert moved - trainable == {"value_head.linear.weight", "value_head.linear.bias"}
    assert len(moved) > 0.8 * len(trainable)

    rollouts = trainer.generate()
    sequences, mask = rollouts.sequences, rollouts.mask
    original = plain.logprobs(plain.load(saved_model(family)), sequences)
    reference = rescored(trainer, sequences, reference=True).logprobs[mask]
    assert_close(reference, original, atol=1e-4, rtol=0)
    assert (rollouts.logprobs[mask] - original).abs().max() > 1e-3

    folder = trainer.save()
    loaded = plain.load(saved_model(family), folder) if way == "lora" else plain.load(folder)
    assert_close(plain.logprobs(loaded, sequences), rollouts.logprobs[mask], atol=1e-4, rtol=0)
    row = sequences.prompts[0], sequences.responses[0]
    trained = plain.forward(trainer.model, *row)[0].cpu()
    assert_close(plain.forward(loaded, *row)[0], trained, atol=1e-4, rtol=0)


def policy_parameters(trainer):
    return trainer._training.runner.network.policy.model.named_parameters()


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"sliding_window": 64}),
        ("qwen2", {"sliding_window": 64}),
        ("gpt_neo", {"window_size": 64}),
    ],
)
def test_the_tiny_models_caps_and_windows_are_active(saved_model, family, change):
    row = tiny.ids_of(tiny.PROMPTS[1]), tiny.ids_of("ab")
    with_it = plain.forward(plain.load(saved_model(family)), *row)[0]
    without = plain.forward(plain.load(saved_model(family, **change)), *row)[0]
    assert (with_it - without).abs().max() > 0.01


def test_the_tiny_llama_has_an_untied_head():
    model = tiny.model("llama")
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)


@pytest.mark.parametrize(
    ("family", "trains"),
    [
        ("gpt2", ("transformer.h.2.", "transformer.ln_f.")),
        ("llama", ("model.layers.2.", "model.norm.")),
        ("t5", ("decoder.block.2.", "decoder.final_layer_norm.")),
        ("bart", ("model.decoder.layers.2.",)),  # its one outer norm is below the blocks
    ],
)
def test_top_layers_trains_the_top_blocks_and_the_final_norm(make_trainer, family, trains):
    for name, parameter in policy_parameters(make_trainer(family, "top_layers")):
        assert parameter.requires_grad == name.startswith(trains), name


def test_lora_with_top_layers_adapts_those_blocks_only(make_trainer):
    trainer = make_trainer("llama", "lora", model={"top_layers": 1})
    adapted = [name for name, _ in policy_parameters(trainer) if "lora_" in name]
    assert len(adapted) == 14 and all(".layers.2." in name for name in adapted)
    assert trainer.fast_paths["frozen_blocks"]


def test_a_head_that_cannot_run_apart_takes_the_plain_path_and_says_so(make_trainer, caplog):
    model = tiny.model("gpt2")

    def favour_repeats(_module, _args, inputs, output):
        if "input_ids" in inputs and output.logits.shape[1]:
            output.logits = output.logits.scatter(2, inputs["input_ids"][..., None], 2.0)

    model.register_forward_hook(favour_repeats, with_kwargs=True)
    with caplog.at_level(logging.WARNING):
        trainer = make_trainer(model={"name": model, "tokenizer": tiny.tokenizer()})
    assert not trainer.fast_paths["chunked_head"] and trainer.fast_paths["kv_cache"]
    assert "chunked_head is not exact" in caplog.text
    assert step(trainer)["sampler_gap"] < 1e-4
    rollouts = trainer.generate()
    assert_close(rollouts.logprobs[rollouts.mask], plain.logprobs(model, rollouts.sequences))


def test_a_model_whose_cache_is_wrong_samples_without_it(make_trainer, caplog):
    model = tiny.model("gpt2")

    def forget_positions(_module, args, inputs):
        return args, {**inputs, "position_ids": None}

    model.register_forward_pre_hook(forget_positions, with_kwargs=True)
    with caplog.at_level(logging.WARNING):
        trainer = make_trainer(
            way="top_layers", model={"name": model, "tokenizer": tiny.tokenizer()}
        )
    assert not trainer.fast_paths["kv_cache"] and not trainer.fast_paths["frozen_blocks"]
    assert "kv_cache is not exact" in caplog.text
    assert max(step(trainer)["sampler_gap"] for _ in range(2)) < 1e-4


def test_a_model_that_sees_later_tokens_is_refused(make_trainer):
    model = tiny.model("gpt2")
    model.transformer.h[0].mlp.register_forward_hook(lambda _m, _x, y: y + y.mean(1, keepdim=True))
    with pytest.raises(UsageError, match="attends to later tokens"):
        make_trainer(model={"name": model, "tokenizer": tiny.tokenizer()})
