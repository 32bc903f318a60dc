"""What a library swaps in on a GPU is off, or has passed the check at load."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations import hub_kernels, moe
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.models.qwen3_5 import modeling_qwen3_5

import tiny
from driving import first_gradient, step
from onetrunk import Trainer
from onetrunk.core.ops.precision import Numerics
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading import source
from onetrunk.model.loading.prepare import prepare_generator

BF16 = Numerics(torch.device("cuda", 0), "bf16")


def with_gradient(tensor, factor):
    """The same values, so that no check of outputs can tell."""
    return tensor.detach() + factor * (tensor - tensor.detach())


def prepare(family, way="full", numerics=BF16, **changes):
    settings = ModelConfig(name=family, **tiny.WAYS[way])
    return prepare_generator(tiny.model(family, **changes), settings, numerics)[0]


@pytest.fixture
def flash(monkeypatch):
    """An attention that keeps flash attention's rules, and scales its queries' gradient."""
    kernel = SimpleNamespace(calls=0, factor=1.0)

    def attend(module, query, key, value, *args, **kwargs):
        if not (query.is_cuda and value.dtype in (torch.bfloat16, torch.float16)):
            raise RuntimeError("FlashAttention only supports fp16 and bf16 on CUDA")
        kernel.calls += 1
        query = with_gradient(query, kernel.factor)
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "fused", attend)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "fused", sdpa_mask)
    return kernel


@pytest.fixture
def fla(monkeypatch):
    """An installed `fla`, which takes only a GPU's tensors, and scales its values' gradient."""
    kernel, name = SimpleNamespace(calls=0, factor=1.0), "chunk_gated_delta_rule"
    own = getattr(modeling_qwen3_5, f"torch_{name}")
    in_torch = getattr(own, "forward", own)

    def run(query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel):
        assert query.is_cuda
        kernel.calls += 1
        options = initial_state, output_final_state, use_qk_l2norm_in_kernel
        return in_torch(query, key, with_gradient(value, kernel.factor), g, beta, 64, *options)

    package = SimpleNamespace(ops=SimpleNamespace(gated_delta_rule=SimpleNamespace(**{name: run})))
    monkeypatch.setitem(sys.modules, "fla", package)
    # As before transformers 5.25, which did not look at the device.
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    choosing = hub_kernels.use_kernel_func_from_hub_with_fallback(name, "fla")
    monkeypatch.setattr(
        modeling_qwen3_5, f"torch_{name}", choosing(lambda *a, **k: in_torch(*a, **k))
    )
    return kernel


def test_asking_for_the_hubs_kernels_gets_a_warning_and_no_copy_of_the_base(saved_model, warnings):
    settings = ModelConfig(name=saved_model("llama"), load_kwargs={"use_kernels": True})
    found = source.ModelSource(settings)
    assert not found.load_as(AutoModelForCausalLM, BF16)[0].use_kernels
    assert found.base_is_stored and "stay off" in warnings()[0]


def test_a_model_that_the_user_has_loaded_loses_the_hubs_kernels(make_config, saved_model):
    model = AutoModelForCausalLM.from_pretrained(saved_model("llama"), use_kernels=True)
    assert model.use_kernels  # which would be fetched once it is on the GPU
    assert step(Trainer(make_config(model={"name": model})))["grad_norm"] > 0
    assert not model.use_kernels


def test_flash_attention_trains_a_whole_model(make_trainer, flash, warnings):
    trainer = make_trainer("llama", model={"load_kwargs": {"attn_implementation": "fused"}})
    flash.calls = 0
    assert step(trainer)["grad_norm"] > 0
    assert flash.calls and not warnings()


@pytest.mark.rotated(at_most=3)
@pytest.mark.parametrize("way", tiny.WAYS)
@pytest.mark.parametrize("factor", [0.0, 1.4])
def test_an_attention_with_wrong_gradients_is_replaced(flash, warnings, way, factor):
    flash.factor = factor
    model = prepare("llama", way, attn_implementation="fused")
    assert model.config._attn_implementation == "sdpa"
    assert "runs without fused" in warnings()[0] and "gradient" in warnings()[0]


def test_what_does_not_train_needs_no_right_gradient(flash, warnings):
    flash.factor = 0.0
    model = prepare_generator(tiny.model("llama", attn_implementation="fused"), None, BF16)[0]
    assert model.config._attn_implementation == "fused" and not warnings()


@pytest.mark.parametrize("numerics", [Numerics(BF16.device, "fp32"), BF16.on_host()], ids=repr)
def test_flash_attention_gives_way_where_it_cannot_run(flash, warnings, numerics):
    model = prepare("llama", numerics=numerics, attn_implementation="fused")
    assert model.config._attn_implementation == "sdpa" and len(warnings()) == 1


@pytest.mark.parametrize("family, with_mask", [("llama", False), ("llama", True), ("t5", True)])
def test_torchs_own_fused_attention_is_checked(monkeypatch, warnings, family, with_mask):
    own = F.scaled_dot_product_attention

    def attend(query, *args, **kwargs):
        is_fused = torch.backends.cuda.flash_sdp_enabled()
        is_fused &= (kwargs["attn_mask"] is not None) == with_mask
        return own(
            with_gradient(query, torch.nan) if is_fused and query.requires_grad else query,
            *args,
            **kwargs,
        )

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    assert prepare(family).get_decoder().config._attn_implementation == "eager"
    assert "without torch's fused attention" in warnings()[0]


def test_grouped_experts_are_checked(monkeypatch, warnings):
    own = moe._grouped_mm
    monkeypatch.setattr(moe, "_grouped_mm", lambda x, w, offs: own(x, with_gradient(w, 0.5), offs))
    assert prepare("qwen3_moe").config._experts_implementation == "eager"
    assert "without grouped experts" in warnings()[0]


@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_fla_is_kept_from_the_plan_and_is_used_if_it_is_right(make_trainer, fla, warnings, factor):
    fla.factor = factor
    trainer = make_trainer("qwen3_5_text", memory={"checkpointing": True})
    fla.calls = 0
    found = first_gradient(trainer)
    assert not [text for text in warnings() if "cannot be traced" in text]
    assert bool(fla.calls) == (factor == 1) != any("without fla" in text for text in warnings())
    fla.factor = 1.0
    assert_close(found, first_gradient(make_trainer("qwen3_5_text")))


@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_a_model_on_its_way_into_shards_is_checked_on_the_device(fla, warnings, factor):
    fla.factor = factor
    model = prepare("qwen3_5_text", numerics=BF16.on_host())
    assert fla.calls and all(weight.is_cpu for weight in model.parameters())
    assert model.model.layers[0].uses_packages == (factor == 1) == (not warnings())
