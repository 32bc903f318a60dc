"""Decoding with one copy of a prompt's keys and values for all its rows."""

import logging
from math import ceil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import Cache

import plain
import tiny
from driving import assert_same_rollouts, budget, perturb, step
from onetrunk.core.ops.batching import prompt_batches
from onetrunk.core.ops.precision import Numerics
from onetrunk.model.config import ModelConfig
from onetrunk.model.footprint.generator import GeneratorFootprint
from onetrunk.model.kv_cache import shared_keys
from onetrunk.model.kv_cache.shared_keys import Groups, Shared, attend
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.sampling import token_loop
from onetrunk.sampling.local import LocalSampler
from replaying import use_traces_as_graphs

pytestmark = pytest.mark.rotated

CPU = torch.device("cpu")
GROUPS = {"rollouts": 16, "samples_per_prompt": 4, "batch_size": 16}
ENDING_EARLY = {"max_new_tokens": 20, "stop": ["a", "e"]}
# Their attention is their own code.
WITHOUT = ("gpt_neo", "gemma2", "bloom")
FAMILIES = [name for name in (*tiny.FAMILIES, *tiny.OTHER_FAMILIES) if name not in WITHOUT]


@pytest.fixture
def both(make_trainer, monkeypatch):
    def make(*args, **sections):
        sharing = make_trainer(*args, **sections)
        with monkeypatch.context() as changes:
            changes.setattr(GeneratorFootprint, "can_share_keys", False)
            copying = make_trainer(*args, **sections | {"speed": {"cuda_graphs": False}})
        assert sharing.fast_paths["shared_cache"] and "shared_cache" not in copying.fast_paths
        perturb(sharing)
        perturb(copying)
        return sharing, copying

    return make


@pytest.fixture
def held(monkeypatch):
    """At each use of a layer: its prompts, its rows, and the positions that it has room for."""
    seen = []

    def watched(query, keys, *args, **kwargs):
        size = sum(part.untyped_storage().nbytes() for part in keys[:2] if part is not None)
        seen.append((len(keys.of_prompts), len(query), size // keys.of_prompts[0, :, 0].nbytes))
        return attend(query, keys, *args, **kwargs)

    monkeypatch.setattr(shared_keys, "attend", watched)
    return seen


@given(
    st.permutations([0, 0, 0, 1, 2, 2]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["none", "bool", "float"]),
    st.sampled_from([None, 0.7]),
)
def test_attention_equals_that_over_copies(prompts, key_heads, kind, scaling):
    torch.manual_seed(0)
    groups, query = Groups.of(prompts, CPU, 3), torch.randn(6, 4, 1, 8)
    keys, values = (
        Shared(torch.randn(3, key_heads, 5, width), torch.randn(6, key_heads, 2, width), groups)
        for width in (8, 3)
    )
    is_seen = (torch.rand(6, 1, 1, 7) < 0.6).index_fill_(3, torch.tensor([6]), True)
    mask = {"none": None, "bool": is_seen, "float": torch.randn(6, 4, 1, 7)}[kind]
    copies = [torch.cat([part.of_prompts[prompts], part.own], 2) for part in (keys, values)]
    expected = F.scaled_dot_product_attention(query, *copies, mask, scale=scaling, enable_gqa=True)
    assert_close(attend(query, keys, values, mask, scaling), expected.transpose(1, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_are_not_rounded_to_16_bits(dtype):
    def shared(of_prompt, own):
        parts = (torch.tensor(part, dtype=dtype).view(1, 1, 1, 2) for part in (of_prompt, own))
        return Shared(*parts, Groups.of([0], CPU, 1))

    query = torch.tensor([512, 1], dtype=dtype).view(1, 1, 1, 2)
    with torch.autocast("cpu", dtype):  # the scores are 131,072 and 131,073
        output = attend(query, shared([256, 0], [256, 1]), shared([1, 0], [0, 1]), None, 1.0)
    assert output.flatten().tolist() == pytest.approx([0.2689, 0.7311], abs=2e-3)


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_draw_what_they_would_from_their_own_copies(both, held, family):
    sharing, copying = both(family, "top_layers", method=GROUPS, generation=ENDING_EARLY)
    held.clear()
    assert_same_rollouts(sharing.generate(), copying.generate())
    assert held[0][0] < held[0][1]
    assert all(prompts <= rows for prompts, rows, _ in held)  # a prompt leaves with its last row
    assert family not in ("llama", "t5") or held[-1][0] < held[0][0]


@pytest.mark.parametrize("family", WITHOUT)
def test_other_models_keep_their_copies_without_a_warning(make_trainer, family):
    assert "shared_cache" not in make_trainer(family, method=GROUPS).fast_paths


@pytest.mark.full
@pytest.mark.parametrize("family", ["gpt2", "qwen2", "t5"])
def test_it_holds_in_graphs_and_beside_a_mask_policy(both, monkeypatch, family):
    traces = use_traces_as_graphs(monkeypatch)
    monkeypatch.setattr(token_loop, "_STRIDE", 2)
    monkeypatch.setattr(token_loop, "_WORTH_LEAVING", 1)
    method = {**GROUPS, "name": "nlpo", "mask": {"top_p": 0.95}}
    sharing, copying = both(family, "top_layers", method=method, generation=ENDING_EARLY)
    traces.clear()
    assert_same_rollouts(sharing.generate(), copying.generate())
    assert all(sharing.fast_paths.values()) and len(traces) > 1


@pytest.mark.parametrize("new_tokens", [1, 2, 8])
@pytest.mark.parametrize("tokens", [1, 60, 130])
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_the_cache_stays_within_sampling_tokens(make_trainer, held, family, tokens, new_tokens):
    trainer = make_trainer(
        family,
        data={"train": ["a" * 40, "b" * 30]},  # each comes twice in a step
        method=GROUPS,
        generation={"max_new_tokens": new_tokens},
        memory={"sampling_tokens": tokens},
    )
    held.clear()
    rollouts = trainer.generate()
    expected = plain.logprobs(trainer.model, rollouts.sequences)
    assert_close(rollouts.logprobs[rollouts.mask], expected, atol=1e-4, rtol=0)
    assert bool(held) == (tokens > 1)
    assert all(size <= tokens and rows <= 4 * prompts for prompts, rows, size in held)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_beams_share_their_prompt(both, held, family):
    evaluation = {"generation": {"beams": 3, "temperature": 0}}
    sharing, copying = both(family, data={"eval": tiny.PROMPTS}, evaluation=evaluation)
    generation = sharing._training.config.generation.model_copy(update={"beams": 3})
    prompts = list(map(tiny.ids_of, tiny.PROMPTS))
    held.clear()
    found, expected = (
        LocalSampler(policy, generation, planned=policy.job.held_out_responses).search(prompts)
        for policy in (sharing._training.runner, copying._training.runner)
    )
    assert found == expected
    assert held and all(rows == 3 * prompts for prompts, rows, _ in held)


def test_the_plan_counts_a_prompt_once(both):
    sections = {"data": {"train": ["a" * 60]}, "generation": {"max_new_tokens": 4}}
    sharing, copying = (budget(one).plan for one in both("llama", method=GROUPS, **sections))
    prompt = copying.sampling_tokens // 16 - 4
    assert prompt >= 60 and sharing.sampling_tokens == 4 * prompt + 16 * 4


def test_a_short_prompt_is_left_to_fused_attention(make_trainer):
    sections = {"data": {"train": ["a"]}, "generation": {"max_new_tokens": 40}}
    assert "shared_cache" not in make_trainer(method=GROUPS, **sections).fast_paths


def test_an_evaluation_neither_shares_nor_shrinks_because_the_rollouts_share(make_trainer, held):
    prompts = [letter * 60 for letter in "abcdefgh"]
    sections = {"data": {"train": prompts, "eval": prompts * 2}, "method": GROUPS}
    trainer = make_trainer("llama", generation={"max_new_tokens": 4}, **sections)
    assert budget(trainer).plan.sampling_tokens >= 16 * 64
    held.clear()
    trainer.evaluate()
    assert trainer.fast_paths["shared_cache"] and not held


def test_rollouts_do_not_share_because_an_evaluations_beams_do(make_trainer, held):
    trainer = make_trainer(
        data={"train": ["a"], "eval": ["a" * 30]},
        method=GROUPS,
        generation={"max_new_tokens": 40},
        evaluation={"generation": {"beams": 3, "temperature": 0}},
    )
    held.clear()
    trainer.generate()
    assert trainer.fast_paths["shared_cache"] and not held


@pytest.mark.parametrize("attention", ["eager", "flex_attention"])
def test_the_plan_knows_that_another_attention_cannot_share(saved_model, attention):
    settings = ModelConfig(
        name=saved_model("llama"), load_kwargs={"attn_implementation": attention}
    )
    assert not GeneratorFootprint(GeneratorSource(settings), settings, Numerics(CPU)).can_share_keys


def test_the_plan_knows_of_a_model_that_touches_its_keys(make_trainer, monkeypatch):
    update = Cache.update
    monkeypatch.setattr(Cache, "update", lambda *a, **k: [x.clone() for x in update(*a, **k)])
    assert "shared_cache" not in make_trainer("llama", method=GROUPS).fast_paths


def test_a_wrong_result_is_noticed_at_the_start(make_trainer, monkeypatch, caplog):
    monkeypatch.setattr(shared_keys, "attend", lambda *args, **kwargs: -attend(*args, **kwargs))
    with caplog.at_level(logging.WARNING):
        trainer = make_trainer("llama", method=GROUPS)
    assert not trainer.fast_paths["shared_cache"] and "shared_cache is not exact" in caplog.text
    assert step(trainer)["sampler_gap"] < 1e-4


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=6),
    st.integers(1, 5),
    st.integers(1, 200),
)
def test_batches_hold_each_row_once_within_the_budget(groups, sharers, room):
    prompts = [[at] * length for at, (length, rows) in enumerate(groups) for _ in range(rows)]
    batches = prompt_batches(prompts, 3, room, sharers)
    assert sorted(row for batch in batches for row in batch) == list(range(len(prompts)))
    for batch in batches:
        own = [prompts[row] for row in batch]
        copies = sum(ceil(own.count(list(one)) / sharers) for one in set(map(tuple, own)))
        assert len(batch) == 1 or copies * max(map(len, own)) + 3 * len(batch) <= room
