"""Sampling from a copy of what trains, in which adapters are merged."""

import pytest
import torch
from torch.testing import assert_close

from driving import assert_same_rollouts, budget, perturb, step
from onetrunk import UsageError
from onetrunk.model.patches import sampling_copy
from onetrunk.model.patches.sampling_copy import round_without_bias

pytestmark = pytest.mark.rotated


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize(
    ("family", "way", "packs"),
    [
        ("gpt2", "lora", False),
        ("qwen2", "lora", True),
        ("gpt2", "full", True),
        ("t5", "lora", False),
        ("bart", "top_layers", True),
    ],
)
def test_the_copy_draws_what_the_policy_would_in_every_step(
    make_trainer, monkeypatch, family, way, packs
):
    monkeypatch.setattr(sampling_copy, "_WORTH_PACKING", 1 if packs else 2**30)
    copying, plain = (
        make_trainer(family, way, memory={"sampling_copy": is_on}) for is_on in (True, False)
    )
    copies, copy = [], sampling_copy._copy
    monkeypatch.setattr(sampling_copy, "_copy", lambda *args: copies.append(1) or copy(*args))
    for _ in range(2):
        perturb(copying)
        perturb(plain)
        assert_same_rollouts(copying.generate(), plain.generate())
    assert copies or (way != "lora" and not sampling_copy.HAS_ONEDNN)
    assert step(copying)["sampler_gap"] < 1e-4


def test_the_plan_has_the_copy_where_there_is_room_and_counts_it(make_trainer):
    with_it = budget(make_trainer("llama", "lora")).forecast
    without = budget(make_trainer("llama", "lora", memory={"sampling_copy": False})).forecast
    assert with_it.plan.sampling_copy
    assert with_it.job.sampling_copy == 3 * 4 * 32 * (32 + 16 + 16 + 32 + 3 * 64)
    extra = [
        own.phases["sampling"].device - sum(own.peaks.parts.values()) for own in (with_it, without)
    ]
    assert extra[0] - extra[1] == with_it.job.sampling_copy


def test_sharded_weights_have_no_copy(make_trainer):
    with pytest.raises(UsageError, match=r"memory\.sampling_copy: sharded"):
        make_trainer(memory={"sampling_copy": True}, distributed={"engine": "fsdp"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("share", [0.1, -0.3])
def test_a_change_that_would_round_away_is_kept_on_average(dtype, share):
    generator = torch.Generator().manual_seed(0)
    base = (1.1 + 0.8 * torch.rand(300, 400, generator=generator)).to(dtype)
    gap = torch.finfo(dtype).eps  # between neighbours from 1 to 2
    merged = base.float() + share * gap
    assert torch.equal(merged.to(dtype), base)
    steps = (round_without_bias(merged, dtype, 1).float() - base.float()) / gap
    assert steps.abs().unique().tolist() == [0, 1]
    assert_close(steps.mean().item(), share, atol=0.01, rtol=0)
    assert torch.equal(round_without_bias(base.float(), dtype, 1), base)
