"""Today's families of models, on the device."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import plain
import tiny
from driving import first_gradient, step

_EXPERTS = {"cuda_graphs"}
# The fast paths that each has to do without, and the way in which CI trains it.
FAMILIES = {
    "qwen3": (set(), "top_layers"),
    "qwen3_moe": (_EXPERTS, "full"),
    "qwen3_5_text": (set(), "lora"),
    "gemma3_text": (set(), "full"),
    "gemma4_text": (set(), None),
    "gemma4": (set(), "full"),
    "gpt_oss": (_EXPERTS, "lora"),
    "lfm2": (set(), "top_layers"),
}
GROUPS = {"name": "grpo", "samples_per_prompt": 3}


@pytest.mark.parametrize(
    "family, way",
    [
        pytest.param(family, way, marks=() if way == quick else pytest.mark.full)
        for family, (_, quick) in FAMILIES.items()
        for way in tiny.WAYS
    ],
)
def test_a_family_samples_its_own_log_probs_and_learns(
    make_trainer, saved_model, warnings, family, way
):
    trainer = make_trainer(family, way, method=GROUPS)
    rollouts = trainer.generate()
    expected = plain.logprobs(plain.load(saved_model(family)), rollouts.sequences)
    assert (rollouts.logprobs[rollouts.mask] - expected).abs().mean() < 0.05
    metrics = trainer.update(rollouts)
    assert metrics["sampler_gap"] < 0.25 and metrics["grad_norm"] > 0
    is_off = {name for name, is_on in trainer.fast_paths.items() if not is_on}
    # Gemma 4's top blocks read the keys of frozen ones, which so cannot be skipped.
    assert is_off - ({"frozen_blocks"} if "gemma4" in family else set()) == FAMILIES[family][0]
    assert not [text for text in warnings() if "runs without" in text]


class _GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes, self.casts = set(), 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if function.overloadpacket is torch.ops.aten._grouped_mm:
            self.dtypes.add(args[1].dtype)
        is_cast = function.overloadpacket is torch.ops.aten._to_copy
        self.casts += is_cast and isinstance(args[0], torch.nn.Parameter) and args[0].ndim == 3
        return function(*args, **(kwargs or {}))


def test_experts_that_train_multiply_in_bf16_and_are_cast_once_for_sampling(make_trainer):
    trainer = make_trainer("qwen3_moe")
    with _GroupedProducts() as sampling:
        trainer.generate()
    with _GroupedProducts() as learning:
        step(trainer)
    assert sampling.casts == 3 * 2  # blocks, and weights in each
    assert learning.dtypes == {torch.bfloat16}


def test_cast_experts_get_the_gradient_of_fp32_ones(make_trainer):
    # With every expert chosen, rounding cannot send a token to another.
    model = {"load_kwargs": {"num_experts_per_tok": 4}}
    exact = make_trainer("qwen3_moe", model=model | {"precision": "fp32"}, method=GROUPS)
    rollouts = exact.generate()
    expected = first_gradient(exact, rollouts)
    found = first_gradient(make_trainer("qwen3_moe", model=model, method=GROUPS), rollouts)
    names = [name for name in expected if ".experts." in name]
    assert len(names) == 6
    for name in names:
        assert_close(
            found[name], expected[name], rtol=0, atol=0.1 * expected[name].abs().max().item()
        )
