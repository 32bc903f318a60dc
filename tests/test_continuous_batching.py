"""A waiting row takes the slot of one that has ended, and draws what it would have drawn anyway."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import plain
import tiny
from driving import assert_same_rollouts, perturb, step
from onetrunk.model.kv_cache import cache, decoding
from onetrunk.model.kv_cache.slots import Slots, Wave, plan_waves
from onetrunk.sampling import token_loop
from replaying import use_traces_as_graphs

pytestmark = pytest.mark.rotated

SINGLES = {"rollouts": 12, "batch_size": 12}
GROUPS = {**SINGLES, "samples_per_prompt": 4}
ROWS = {"train": ["the cat sat", "a", "on the mat.", "so long", "dog", "ran off"]}
FEW_SLOTS = {"sampling_tokens": 100, "micro_batch_tokens": 24}
# They count positions, or build masks, in a way of their own.
WITHOUT = ("gpt_neo", "bloom", "t5", "mt5", "bart", "pegasus")
FAMILIES = [*tiny.FAMILIES, *tiny.OTHER_FAMILIES, *tiny.RECENT_FAMILIES]


@pytest.fixture
def both(make_trainer):
    def make(family, way, method, **generation):
        sections = {"data": ROWS, "method": method}
        sections["generation"] = {"max_new_tokens": 20, **generation}
        refilling = make_trainer(family, way, memory=FEW_SLOTS, **sections)
        at_once = make_trainer(family, way, speed={"cuda_graphs": False}, **sections)
        assert "continuous_batching" not in at_once.fast_paths
        perturb(refilling)
        perturb(at_once)
        return refilling, at_once

    return make


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize("method", [SINGLES, GROUPS], ids=["singles", "groups"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_draw_what_they_would_all_at_once(both, family, method):
    refilling, at_once = both(family, "top_layers", method)
    assert refilling.fast_paths.get("continuous_batching") is (None if family in WITHOUT else True)
    assert_same_rollouts(refilling.generate(), at_once.generate())
    assert step(refilling)["sampler_gap"] < 1e-4


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("method", [SINGLES, GROUPS], ids=["singles", "groups"])
@pytest.mark.parametrize("family", ["gpt2", "qwen2", "qwen3_5_text", "lfm2"])
def test_one_graph_serves_all_the_rows(both, monkeypatch, family, method):
    traces = use_traces_as_graphs(monkeypatch)
    monkeypatch.setattr(token_loop, "_STRIDE", 3)
    nlpo = {**method, "name": "nlpo", "mask": {"top_p": 0.95, "min_tokens": 5}}
    refilling, at_once = both(family, "lora", nlpo, min_new_tokens=2, top_p=0.98)
    traces.clear()
    assert_same_rollouts(refilling.generate(), at_once.generate())
    assert refilling.fast_paths["continuous_batching"] and len(traces) == 1


def test_under_graphs_attention_widens_in_stages(make_trainer, saved_model, monkeypatch):
    use_traces_as_graphs(monkeypatch)
    monkeypatch.setattr(decoding, "_STAGE_COLUMNS", 16)
    trainer = make_trainer(
        model={"name": saved_model("llama", num_hidden_layers=1)},
        data={"train": ["abc"]},
        generation={"max_new_tokens": 40, "min_new_tokens": 40},
    )
    ends, show = [], cache.Store.show
    monkeypatch.setattr(cache.Store, "show", lambda *args: ends.append(args[3]) or show(*args))
    rollouts = trainer.generate()
    assert list(dict.fromkeys(ends)) == [16, 32, 43]
    assert_close(
        rollouts.unrestricted_logprobs.flatten(), plain.logprobs(trainer.model, rollouts.sequences)
    )


@torch.no_grad()
def test_an_idle_slot_never_runs_out_of_its_window(make_trainer, monkeypatch):
    monkeypatch.setattr(decoding, "_STAGE_COLUMNS", 8)
    policy = make_trainer("qwen2", data=ROWS, method=GROUPS)._training.runner
    batch = policy.start_decoding([[7, 8]] * 9, Wave([*range(9)], 3, 1, 2), 60, False, static=True)
    for _ in range(4):  # two rows at a time share the one prompt, so the third slot stays idle
        batch.admit()
        batch.prepare(4)
        for _ in range(4):
            assert batch.next_states()[0].isfinite().all()
            batch.append(torch.tensor([9, 9, 9]))
        batch.release(dict.fromkeys(batch.slots.live, 4))


def test_no_slot_is_idle_while_rows_wait(make_trainer):
    trainer = make_trainer(
        data={"train": ["abc"]},
        method={"rollouts": 40},
        generation={"max_new_tokens": 20},
        memory={"sampling_tokens": 4 * (4 + 20)},
    )
    sizes = []
    trainer.model.lm_head.register_forward_hook(lambda _m, x, _y: sizes.append(x[0].shape[1]))
    lengths, ends = list(map(len, trainer.generate().completion_ids)), [0] * 4
    for length in lengths:  # each row goes to the slot that is free first
        ends[ends.index(min(ends))] += length
    sizes = list(filter(None, sizes))
    assert len(sizes) == max(ends) and sum(sizes) == sum(lengths)


def test_masks_that_ignore_a_rows_position_are_noticed(make_trainer, monkeypatch, warnings):
    def as_the_last_row(build, **options):
        return build(**options | {"q_offset": options["kv_length"] - 1})

    monkeypatch.setattr(decoding, "_mask_by_row", as_the_last_row)
    trainer = make_trainer("qwen2", data=ROWS, method=SINGLES, memory={"sampling_tokens": 70})
    assert trainer.fast_paths["continuous_batching"] is False
    assert any("continuous_batching is not exact" in text for text in warnings())
    assert step(trainer)["sampler_gap"] < 1e-4


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=6),
    st.integers(1, 5),
    st.integers(1, 300),
    st.randoms(),
)
def test_every_row_gets_a_slot_once_and_within_the_budget(groups, sharers, room, random):
    prompts = [[at] * length for at, (length, rows) in enumerate(groups) for _ in range(rows)]
    seated = []
    for wave in plan_waves(prompts, 10, room, sharers, refills=True):
        width = max(len(prompts[row]) for row in wave.rows)
        assert (
            wave.slots == 1 or (wave.prompt_slots or wave.slots) * width + wave.slots * 10 <= room
        )
        slots, held = Slots(prompts, wave), {}
        while slots.waiting or slots.live:
            while slots.can_seat:
                seated.append(seat := slots.seat())
                held[seat.prompt_slot] = prompts[seat.row]
            assert len(slots.rows) == wave.slots and len(slots.prompts) == wave.prompt_slots
            if wave.prompt_slots:
                places = {row: slots.prompt_slots[slot] for slot, row in slots.live.items()}
                assert all(held[place] == prompts[row] for row, place in places.items())
                assert max(Counter(places.values()).values()) <= sharers
            slots.release(random.choice(list(slots.live)))
    assert sorted(seat.row for seat in seated) == list(range(len(prompts)))
