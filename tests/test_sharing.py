"""A prompt is read once for all its responses, and the result is that of reading each whole."""

import logging
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import plain
import tiny
from driving import count_tokens, first_update, perturb
from onetrunk import Trainer, UsageError
from onetrunk.core.ops.batching import prompt_batches
from onetrunk.engine.splitting import Piece, assign_by_prompt, equalise_passes

pytestmark = pytest.mark.rotated

UNCLIPPED = {"lr": 0, "max_grad_norm": None}
GROUPS = {"rollouts": 24, "samples_per_prompt": 4, "batch_size": 24, "update_epochs": 1}
# Several prompts share a round, and the samples of the longest need several micro-batches.
SPLIT = {"micro_batch_tokens": 64, "head_tokens": 5}
FAMILIES = [*tiny.FAMILIES, *tiny.OTHER_FAMILIES]
WAYS = list(tiny.WAYS)
CASES = [
    pytest.param(family, way, marks=() if way == WAYS[at % 3] else pytest.mark.full)
    for at, family in enumerate(FAMILIES)
    for way in WAYS
]
IS_SEQ2SEQ = ("t5", "bart", "mt5", "pegasus")


def assert_sharing_changes_nothing(config, memory=SPLIT, atol=2e-5):
    results = []
    for own in ({**memory, "share_prompts": True}, {"share_prompts": False}):
        trainer = Trainer(config | {"memory": own, "optimizer": UNCLIPPED})
        assert trainer.fast_paths.get("shared_prompts", False) == own["share_prompts"]
        perturb(trainer)
        results.append(first_update(trainer))
    (shared, gradient), (whole, expected) = results
    assert shared == pytest.approx(whole, rel=1e-3, abs=5 * atol)
    largest = max(own.abs().max().item() for own in expected.values())
    assert_close(gradient, expected, atol=atol * max(largest, 1), rtol=1e-3)
    assert largest > 0.005


@pytest.mark.rotated(at_most=3)
@pytest.mark.parametrize(("family", "way"), CASES)
def test_a_prompts_samples_give_the_unshared_loss_and_gradient(make_config, family, way):
    assert_sharing_changes_nothing(make_config(family, way, method=GROUPS))


@pytest.mark.rotated(at_most=3)
@pytest.mark.parametrize(("family", "way"), CASES)
def test_a_dpo_pair_gives_the_unshared_loss_and_gradient(make_offline, family, way):
    assert_sharing_changes_nothing(make_offline("dpo", family, way))


@pytest.mark.rotated(at_most=5)
@pytest.mark.parametrize(
    ("family", "way"),
    [case for case in CASES if case.values[0] not in (*IS_SEQ2SEQ, "cohere", "granite")],
)
def test_a_reward_pair_gives_the_unshared_loss_and_gradient(make_offline, family, way):
    assert_sharing_changes_nothing(make_offline("reward", family, way), {"micro_batch_tokens": 64})


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "t5"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_it_holds_with_checkpointing_and_a_separate_critic(make_config, family, way):
    config = make_config(family, way, method={**GROUPS, "critic": "separate"})
    assert_sharing_changes_nothing(config, SPLIT | {"checkpointing": True})


@pytest.mark.parametrize("name", ["reward", "dpo", "ilql"])
def test_pairs_with_nothing_or_a_single_token_in_common(make_offline, name):
    sides = [("a", "bc", "d"), ("a", "x</s>", "x</s></s>"), ("ab", "", "c")]
    sides += [("", "no", "yes")] * (name == "reward")
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in sides]
    model = {"tokenizer": tiny.tokenizer("$A", pad_token="</s>")}
    config = make_offline(name, "gpt2", "top_layers", model=model, data={"train": rows})
    assert_sharing_changes_nothing(config, {"checkpointing": True})


def test_one_pairs_prompt_and_anothers_response_may_exceed_the_context_together(make_offline):
    rows = [
        {"prompt": "ab" * 44, "chosen": "c", "rejected": "d"},
        {"prompt": "ab" * 34, "chosen": "cd" * 12, "rejected": "e"},
    ]
    assert_sharing_changes_nothing(make_offline("dpo", "gpt_neo", data={"train": rows}), {})


def test_a_pair_with_nothing_in_common_may_fill_the_context(make_offline):
    rows = [{"prompt": "", "chosen": "a" * 120, "rejected": "b" * 120}]
    assert_sharing_changes_nothing(make_offline("reward", "gpt_neo", data={"train": rows}), {})


@pytest.mark.parametrize("name", ["dpo", "reward"])
def test_nothing_is_shared_across_the_length_that_rescales_positions(
    make_offline, saved_model, name
):
    def trainer(length, **memory):
        rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
        rope |= {"factor": 96 / length, "original_max_position_embeddings": length}
        tiny.model("llama", rope_parameters=rope).save_pretrained(f"rope-{length}")
        model = {"name": f"rope-{length}", "tokenizer": tiny.tokenizer()}
        return Trainer(make_offline(name, model=model, memory=memory))

    assert trainer(90).fast_paths["shared_prompts"]
    assert "shared_prompts" not in trainer(48).fast_paths
    with pytest.raises(UsageError, match="more than 48 tokens"):
        trainer(48, share_prompts=True)


def test_an_adapter_that_leaves_the_prompts_keys_alone_trains(make_config):
    model = {"top_layers": 1, "lora": {"rank": 2, "targets": ["q_proj"]}}
    assert_sharing_changes_nothing(make_config("llama", method=GROUPS, model=model))


@pytest.mark.parametrize(("family", "way"), [(f, w) for f in ("qwen2", "t5") for w in WAYS])
def test_samples_of_one_prompt_have_their_own_log_probs(make_trainer, saved_model, family, way):
    rollouts = make_trainer(family, way, method=GROUPS, memory=SPLIT).generate()
    expected = plain.logprobs(plain.load(saved_model(family)), rollouts.sequences)
    assert_close(rollouts.logprobs[rollouts.mask], expected, atol=1e-4, rtol=0)
    assert len(set(map(tuple, rollouts.completion_ids))) > 12


@pytest.mark.parametrize("tokens", [1, 64, 4096])
@pytest.mark.parametrize(
    ("family", "path"), [("gpt2", "transformer.h.0.mlp"), ("t5", "encoder.block.0.layer.1")]
)
def test_each_pass_reads_a_prompt_once(make_trainer, family, path, tokens):
    prompts = [letter * 30 for letter in "abcdef"]
    trainer = make_trainer(
        family,
        "lora",  # the reference then runs the same frozen layers
        data={"train": prompts},
        method={**GROUPS, "name": "grpo"},
        generation={"min_new_tokens": 10},
        memory={"micro_batch_tokens": tokens, "sampling_tokens": 6 * 41, "sampling_copy": False},
    )
    counted, block = Counter(), trainer.model.get_submodule(f"base_model.model.{path}")
    count_tokens(
        next(m for m in block.modules() if hasattr(m, "base_layer")).base_layer, counted, 0
    )
    rollouts = trainer.generate()
    once = 6 * 30 + 24 * 10 if family == "gpt2" else 6 * 31
    assert counted.pop(0) == once
    trainer.update(rollouts)
    assert counted[0] == 2 * once


@pytest.mark.parametrize(("name", "passes"), [("dpo", 2), ("reward", 1)])
def test_a_pair_reads_its_prompt_once(make_offline, name, passes):
    rows = [{"prompt": letter * 30, "chosen": "xx", "rejected": "yy"} for letter in "abc"]
    trainer, counted = Trainer(make_offline(name, "gpt2", "lora", data={"train": rows})), Counter()
    count_tokens(trainer.model.transformer.h[0].mlp.c_fc.base_layer, counted, 0)
    trainer.update()
    assert counted[0] == passes * 3 * (30 + 2 * 3)


def test_short_prompts_are_not_worth_a_pass_of_their_own(make_trainer):
    long_responses = {"generation": {"max_new_tokens": 80}, "method": GROUPS}
    assert "shared_prompts" not in make_trainer(data={"train": ["a"]}, **long_responses).fast_paths
    assert make_trainer(data={"train": ["a" * 12]}, **long_responses).fast_paths["shared_prompts"]


def test_a_model_that_cannot_go_on_from_a_prompt_reads_it_again(make_trainer, caplog):
    model = tiny.model("gpt2")
    model.register_forward_pre_hook(
        lambda _, args, inputs: (args, {**inputs, "position_ids": None}), with_kwargs=True
    )
    with caplog.at_level(logging.WARNING):
        trainer = make_trainer(model={"name": model, "tokenizer": tiny.tokenizer()}, method=GROUPS)
    assert "shared_prompts is not exact" in caplog.text
    assert trainer.update()["sampler_gap"] < 1e-4


def test_no_tensor_of_a_round_is_made_without_its_device(make_trainer):
    trainer = make_trainer("llama", "top_layers", method=GROUPS, memory=SPLIT)
    trainer.update()
    with torch.device("meta"):
        assert trainer.update()["sampler_gap"] < 1e-4


GROUPED = st.lists(
    st.tuples(st.integers(0, 60), st.lists(st.integers(1, 40), min_size=1, max_size=6)),
    min_size=1,
    max_size=8,
)


@given(GROUPED, st.integers(1, 4), st.integers(1, 400))
def test_rounds_hold_each_row_once_within_the_budget(groups, count, budget):
    pieces = [Piece(n, 1, (at,) * size) for at, (size, rows) in enumerate(groups) for n in rows]
    longest, seen = max(piece.shared + piece.tokens for piece in pieces), []
    rounds = equalise_passes(pieces, assign_by_prompt(pieces, count), budget)
    for together in rounds:
        assert len(set(map(len, together))) == 1
        for batches in filter(any, together):
            prompts = {pieces[index].prompt for batch in batches for index in batch}
            width = max(map(len, prompts))
            for batch in filter(None, batches):
                tokens = max(pieces[index].tokens for index in batch)
                assert width + tokens <= longest
                assert len(batch) == 1 or len(prompts) * width + len(batch) * tokens <= budget
                seen += batch
    assert sorted(seen) == list(range(len(pieces)))
    if count == 1:
        read = [{pieces[i].prompt for batch in own for i in batch} - {()} for (own,) in rounds]
        assert sum(map(len, read)) == len(set().union(*read))


def test_a_prompt_goes_to_one_process_unless_others_would_be_idle():
    pieces = [Piece(5, 1, (prompt,) * 9) for prompt in (1, 2) for _ in range(4)]
    assert assign_by_prompt(pieces, 2) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert assign_by_prompt(pieces, 4) == [[0, 2], [1, 3], [4, 6], [5, 7]]


def test_sampling_parts_a_prompts_rows_only_when_they_do_not_fit_together():
    prompts = [[1] * 5] * 3 + [[2] * 5] * 3
    assert prompt_batches(prompts, 5, 50) == [[0, 1, 2], [3, 4, 5]]
    assert prompt_batches(prompts, 5, 20) == [[0, 1], [2], [3, 4], [5]]
    assert prompt_batches(prompts, 5, 60) == [list(range(6))]
