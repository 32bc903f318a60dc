"""bf16 and fp16: what is rounded, what is not, and that models still learn."""

import math

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch.testing import assert_close
from transformers import (
    AutoModelForSequenceClassification,
    XGLMConfig,
    XGLMForCausalLM,
    modeling_utils,
)

import plain
import tiny
from driving import first_gradient, network, perturb, rescored, step, weights
from learning import gap_closed, share_of_vowels, task
from onetrunk import Trainer, UsageError
from onetrunk.core.ops.precision import Numerics
from onetrunk.model.patches import output_layer

pytestmark = pytest.mark.rotated

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
BF16 = {"precision": "bf16"}
ONE_BATCH = {"batch_size": 6, "update_epochs": 1}


def flat(tensors):
    return torch.cat([tensor.flatten().float() for tensor in tensors.values()])


def families():
    """Every one in bf16, and those with a way of their own to mix precisions in every way."""
    for family in {**tiny.FAMILIES, **tiny.OTHER_FAMILIES}:
        for way in tiny.WAYS:
            is_quick = family in ("gpt2", "llama", "t5") or (family, way) == ("bart", "lora")
            yield pytest.param(family, way, marks=() if is_quick else pytest.mark.full)


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize(("family", "way"), list(families()))
def test_only_what_is_frozen_is_stored_rounded(make_trainer, family, way):
    method = {"name": "nlpo", "mask": {"top_k": 20}, "critic": "separate"}
    trainer = make_trainer(family, way, model=BF16, method=method)
    assert all(trainer.fast_paths.values())
    for module in trainer.model.modules():
        for weight in module.parameters(recurse=False):
            is_fp32 = weight.requires_grad or isinstance(module, torch.nn.LayerNorm)
            assert weight.dtype == (torch.float32 if is_fp32 else torch.bfloat16)

    rollouts = trainer.generate()
    outputs = rescored(trainer, rollouts.sequences, entropy=True, unrestricted=True)
    parts = [part for part in (rollouts.logprobs, *outputs) if part is not None]
    assert {part.dtype for part in parts} == {torch.float32}
    # The reference is stored rounded, and still gives the policy's very numbers.
    unrestricted = type(rollouts.sequences)(*list(vars(rollouts.sequences).values())[:3])
    both = [rescored(trainer, unrestricted, reference=on).logprobs for on in (False, True)]
    assert_close(*both, atol=0, rtol=0)
    metrics = trainer.update(rollouts)
    assert metrics["updates"] == 4 and metrics["sampler_gap"] < 0.25


def test_int8_does_not_log_at_every_call(make_trainer, caplog):
    model = {"quantization": "int8", "precision": "bf16"}
    make_trainer("llama", "lora", model=model, generation={"max_new_tokens": 2}).generate()
    assert "will be cast" not in caplog.text


def test_a_family_whose_states_are_fp32_above_frozen_embeddings(make_trainer):
    sizes = {"d_model": 32, "ffn_dim": 64, "num_layers": 2, "attention_heads": 4}
    model = XGLMForCausalLM(XGLMConfig(vocab_size=tiny.VOCABULARY, **sizes))
    given = {"name": model, "tokenizer": tiny.tokenizer()}
    assert step(make_trainer(way="lora", model=given | BF16))["updates"] == 4


def test_a_wrong_fast_path_does_not_hide_behind_large_logits(make_trainer):
    model = tiny.model("bart")
    model.final_logits_bias -= 100

    def spoil(_module, _args, options, output):
        output.last_hidden_state += 0.5 * options["use_cache"]

    model.model.decoder.register_forward_hook(spoil, with_kwargs=True)
    trainer = make_trainer(model={"name": model, "tokenizer": tiny.tokenizer(), **BF16})
    assert not trainer.fast_paths["kv_cache"]


def test_snapshots_take_about_half_the_room(make_trainer):
    net = network(make_trainer(model=BF16, method={"name": "nlpo", "mask": {"top_k": 5}}))
    for twin in (net.reference, net.mask_policy):
        assert twin.model.transformer.h[0].mlp.c_fc.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("way", tiny.WAYS)
def test_the_gradient_is_near_that_of_fp32(make_trainer, precision, way):
    sections = {"method": ONE_BATCH, "optimizer": {"max_grad_norm": None}}
    sections["memory"] = {"cache_frozen": False, "head_tokens": 7}
    exact = make_trainer("llama", way, **sections)
    low = make_trainer("llama", way, model={"precision": precision}, **sections)
    for trainer in (exact, low):
        perturb(trainer, 0.01)
    rollouts = exact.generate()
    expected, found = flat(first_gradient(exact, rollouts)), flat(first_gradient(low, rollouts))
    error = (found - expected).norm() / expected.norm()
    assert 0 < error < {"bf16": 0.15, "fp16": 0.02}[precision]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_are_not_rounded(dtype, monkeypatch):
    monkeypatch.setattr(output_layer, "_UPCAST_ELEMENTS", 50)
    torch.manual_seed(0)
    layer = output_layer.OutputLayer(16, 41, dtype=dtype)
    rows = (100 * torch.randn(2, 3, 16)).bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(rows)
    expected = rows.float() @ layer.weight.float().T + layer.bias.float()
    assert_close(found, expected, atol=1e-4, rtol=0)
    # Whole numbers, so that the order of a sum cannot show.
    upstream, inputs = torch.randint(-3, 4, (2, 3, 41)).float(), [rows, *layer.parameters()]
    assert_close(*(torch.autograd.grad(logits, inputs, upstream) for logits in (found, expected)))


@pytest.mark.parametrize("precision", ["fp32", *DTYPES])
@pytest.mark.parametrize("log_ratio", [200, -200])
def test_huge_log_ratios_give_finite_gradients(make_trainer, precision, log_ratio):
    trainer = make_trainer(model={"precision": precision}, method=ONE_BATCH)
    rollouts = trainer.generate()
    rollouts.logprobs[:, 0] -= log_ratio
    metrics = trainer.update(rollouts)
    assert metrics["updates"] == 1 and math.isfinite(metrics["grad_norm"])
    assert flat(weights(trainer)).isfinite().all()


@pytest.mark.parametrize("precision", DTYPES)
def test_a_step_that_is_not_finite_changes_nothing(make_trainer, precision, caplog):
    trainer, control = (make_trainer(model={"precision": precision}) for _ in range(2))
    with trainer.model.transformer.ln_f.weight.register_hook(lambda grad: grad * math.nan):
        assert step(trainer)["updates"] == 0
    assert "skipped 4 of 4 updates" in caplog.text
    assert_close(weights(trainer), weights(control), atol=0, rtol=0)
    states = [one._training.runner.engine.state_dict() for one in (trainer, control)]
    assert states[0] == states[1]


def test_a_batch_that_overflows_the_loss_scale_is_done_again(make_trainer):
    def norm(scale):
        trainer = make_trainer(model={"precision": "fp16"}, method=ONE_BATCH)
        engine = trainer._training.runner.engine
        engine._scale.value = scale
        return step(trainer)["grad_norm"], engine._scale.value

    (found, lowered), (expected, kept) = norm(2.0**30), norm(2.0**8)
    assert found == pytest.approx(expected, rel=1e-2)
    assert kept == 2.0**8 < lowered < 2.0**30


def test_the_loss_scale_saves_small_gradients(make_trainer):
    def gradient(precision):
        method = {**ONE_BATCH, "whiten_advantages": False, "value_coef": 0, "kl": {"coef": 0}}
        trainer = make_trainer(
            model={"precision": precision}, method=method, rewards=[lambda prompts: [1e-6] * 6]
        )
        return flat(first_gradient(trainer, rollouts))

    rollouts = make_trainer().generate()
    expected = gradient("fp32")
    assert (gradient("fp16") - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("way", ["full", "top_layers"])
def test_many_tiny_updates_move_weights_as_far_as_in_fp32(make_offline, way):
    def distance(precision):
        optimizer = {"lr": 1e-6, "schedule": "constant"}
        config = make_offline("sft", way=way, model={"precision": precision}, optimizer=optimizer)
        trainer = Trainer(config)
        start = flat(weights(trainer))
        for _ in range(20):
            trainer.update()
        return (flat(weights(trainer)) - start).norm().item()

    assert distance("bf16") == pytest.approx(distance("fp32"), rel=0.05)


@pytest.mark.full
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(("family", "way", "lr"), [("gpt2", "full", 3e-3), ("llama", "lora", 1e-2)])
def test_a_policy_learns(make_trainer, precision, family, way, lr):
    trainer = make_trainer(
        family, way, [share_of_vowels], model={"precision": precision}, **task(lr)
    )
    assert gap_closed(trainer, steps=25) >= 0.5


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("way", tiny.WAYS)
@pytest.mark.parametrize(("name", "family"), [("sft", "llama"), ("reward", "bert")])
def test_an_offline_method_learns(make_offline, precision, way, name, family):
    sections = {"model": {"precision": precision}, "optimizer": {"lr": 1e-2}, "run": {"steps": 20}}
    trainer = Trainer(make_offline(name, family, way, **sections))
    losses = [trainer.update()["loss"] for _ in range(20)]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("way", tiny.WAYS)
def test_the_export_holds_the_unrounded_weights(make_trainer, saved_model, way):
    trainer = make_trainer(way=way, model=BF16)
    step(trainer)
    folder = trainer.save("saved")
    loaded = plain.load(saved_model("gpt2"), folder) if way == "lora" else plain.load(folder)
    for name, weight in trainer.model.named_parameters():
        if weight.requires_grad:
            assert_close(loaded.get_parameter(name), weight, atol=0, rtol=0)


def test_a_model_that_was_passed_in_runs_by_itself_and_can_go_back_to_fp32(make_trainer):
    model, ids = tiny.model("llama"), torch.tensor([[7, 8, 9]])
    frequencies = model.model.rotary_emb.inv_freq.clone()
    given = {"name": model, "tokenizer": tiny.tokenizer()}
    step(make_trainer(way="top_layers", model=given | BF16))
    assert model(ids).logits.dtype == torch.float32 and model.dtype == torch.bfloat16
    assert_close(model.model.rotary_emb.inv_freq, frequencies, atol=0, rtol=0)
    assert step(make_trainer(model=given))["sampler_gap"] < 1e-4


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_a_reward_model_follows_the_policys_precision_or_its_own(
    make_offline, make_trainer, family
):
    judge = Trainer(make_offline("reward", family, "lora", model=BF16))
    judge.update()
    judge.save("judge")
    assert AutoModelForSequenceClassification.from_pretrained("judge").dtype == torch.float32
    own = [{"name": precision, "precision": precision} for precision in ("fp32", *DTYPES)]
    trainer = make_trainer(model=BF16, rewards=[{"model": "judge", **e} for e in [{}, *own]])
    scores = trainer.score(trainer.generate()).by_name
    assert scores["judge"] == scores["bf16"] != scores["fp32"] != scores["fp16"]
    assert scores["bf16"] == pytest.approx(scores["fp32"], abs=0.1)
    assert scores["bf16"] != torch.tensor(scores["bf16"]).bfloat16().tolist()


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("way", tiny.WAYS)
def test_a_critic_from_a_reward_model(make_offline, make_trainer, way):
    Trainer(make_offline("reward", "llama")).save("judge")
    trainer = make_trainer("llama", way, model=BF16, method={"critic_from": "judge"})
    assert step(trainer)["updates"] == 4


@pytest.mark.rotated(at_most=4)
@pytest.mark.parametrize(
    "scores",
    [
        *(torch.ones(6, dtype=dtype) for dtype in (torch.bfloat16, torch.bool, torch.float8_e5m2)),
        *(np.ones(6, dtype) for dtype in (np.float16, np.longdouble, np.uint8, bool, object)),
        list(np.ones(6, np.longdouble)),
        list(torch.ones(6, dtype=torch.bfloat16, requires_grad=True)),
    ],
)
def test_rewards_of_any_dtype(make_trainer, scores):
    assert step(make_trainer(model=BF16, rewards=[lambda prompts: scores]))["reward"] == 1


def test_t5_is_refused_in_fp16_before_its_weights_load(make_trainer, monkeypatch, saved_model):
    saved_model("t5")
    monkeypatch.setattr("onetrunk.model.loading.hub.load_weights", None)
    with pytest.raises(UsageError, match=r"model.precision: a t5 .* overflow in fp16. Use bf16"):
        make_trainer("t5", model={"precision": "fp16"})


def test_any_model_that_overflows_in_fp16_is_refused(make_trainer):
    model = tiny.model("gpt2")
    model.transformer.h[0].mlp.c_fc.weight.data *= 1e6
    with pytest.raises(UsageError, match=r"overflows in fp16. Use bf16"):
        make_trainer(model={"name": model, "tokenizer": tiny.tokenizer(), "precision": "fp16"})


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "fp32"), ((8, 0), "bf16")])
def test_auto_is_bf16_where_it_is_native(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: capability)
    assert Numerics.of(torch.device("cuda"), "auto", None).precision == expected
    assert Numerics.of(torch.device("cpu"), "auto", None).precision == "fp32"


def test_the_stored_file_is_never_mapped_beside_the_weights(make_trainer, monkeypatch):
    backends = []
    monkeypatch.setattr(
        "onetrunk.model.patches.libraries.safe_open",
        lambda *args, **options: backends.append(options["backend"]) or safe_open(*args, **options),
    )
    make_trainer(way="lora", model=BF16)
    assert set(backends) == {"pread"} and modeling_utils.safe_open is safe_open


def test_a_gpu_rounds_the_head_once_for_all_the_tokens_of_a_step(make_trainer, monkeypatch):
    factors = []

    def product(left, right, out_dtype):
        factors.append(right)
        return left.to(out_dtype) @ right.to(out_dtype)

    monkeypatch.setattr(output_layer, "multiplies_into_fp32", lambda _device, low: low is not None)
    monkeypatch.setattr(torch, "mm", product)
    trainer = make_trainer(model=BF16, generation={"min_new_tokens": 5}, optimizer={"lr": 0.01})
    for _ in range(2):  # the second time, with the weights as they have become
        factors.clear()
        rollouts = trainer.generate()
        assert len(factors) >= 5 and len({factor.data_ptr() for factor in factors}) == 1
        assert torch.equal(factors[0].T, trainer.model.lm_head.weight.bfloat16())
        trainer.update(rollouts)
