"""Nothing is computed or stored twice. These tests count; they do not time."""

import gc
import weakref
from collections import Counter

import pytest
import torch

import tiny
from driving import VocabularyRows, count_tokens, network, step
from onetrunk.model.kv_cache import cache
from replaying import HostReads

pytestmark = pytest.mark.rotated

FORCED = {"max_new_tokens": 10, "min_new_tokens": 10}


def lengths(sequences):
    return [text.length for (text,) in sequences.examples]


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "t5", "bart"])
def test_no_batch_by_length_by_vocabulary_tensor_is_held(make_trainer, saved_model, family):
    def peak(head_tokens):
        trainer = make_trainer(
            model={"name": saved_model(family, vocab_size=VocabularyRows.WIDE)},
            method={"batch_size": 6, "entropy_coef": 0.01},
            generation={"max_new_tokens": 40, "min_new_tokens": 40},
            memory={"head_tokens": head_tokens},
        )
        with VocabularyRows() as rows:
            step(trainer)
        return rows.peak

    assert peak(head_tokens=6) <= 8 * 6
    assert peak(head_tokens=1000) >= 6 * 40  # so the count would have seen one


def test_the_cache_is_allocated_once_at_the_size_of_the_request(make_trainer, monkeypatch):
    seen, show = [], cache.Store.show
    trainer = make_trainer(generation=FORCED, memory={"micro_batch_tokens": 60})
    monkeypatch.setattr(cache.Store, "show", lambda *args: seen.append(show(*args)) or seen[-1])
    rollouts = trainer.generate()
    positions = max(lengths(rollouts.sequences)) - 1
    storages = {keys.data_ptr(): keys.untyped_storage().nbytes() for keys, _ in seen}
    assert list(storages.values()) == [6 * positions * 32 * 4] * 3  # one for each block


def test_sampling_reads_each_token_once_and_finished_rows_leave(make_trainer):
    trainer, tokens = make_trainer(data={"train": ["abc"]}), Counter()
    count_tokens(trainer.model.transformer.h[0].mlp, tokens, "block")
    count_tokens(trainer.model.lm_head, tokens, "head")
    rollouts = trainer.generate()
    assert not rollouts.mask.all()
    drawn = rollouts.mask.sum()
    assert tokens == {"block": 3 + drawn, "head": drawn}  # the six have one prompt


def test_long_prompts_are_read_in_pieces_within_the_token_budget(make_trainer):
    for family, path in [("gpt2", "transformer.h.0.mlp"), ("t5", "encoder.block.0.layer.1")]:
        trainer, sizes = make_trainer(family, memory={"micro_batch_tokens": 48}), []
        trainer.model.get_submodule(path).register_forward_hook(
            lambda _m, x, _y, sizes=sizes: sizes.append(x[0].shape[:-1].numel())
        )
        trainer.generate()
        assert 24 < max(sizes) <= 48


def test_a_steps_states_are_freed_without_the_cycle_collector(make_trainer):
    trainer = make_trainer("gpt2", "top_layers")
    gc.disable()
    try:
        rollouts = trainer.generate()
        states = weakref.ref(rollouts.sequences.frozen[0].blocks)
        trainer.update(rollouts)
        del rollouts
        assert states() is None
    finally:
        gc.enable()


def test_padding_is_not_read_with_the_prompts(make_trainer):
    trainer, tokens = make_trainer(generation=FORCED, memory={"micro_batch_tokens": 6}), Counter()
    count_tokens(trainer.model.transformer.h[0].mlp, tokens, "block")
    read = [length - 1 for length in lengths(trainer.generate().sequences)]
    assert sum(read) <= tokens["block"] <= sum(read) + 6 < 0.6 * 6 * max(read)


def test_the_last_block_runs_only_where_it_is_read(make_trainer):
    trainer = make_trainer(data={"train": tiny.PROMPTS[1:4]}, method={"rollouts": 3})
    rollouts, tokens = trainer.generate(), Counter()
    count_tokens(trainer.model.transformer.h[2].mlp.c_fc, tokens, "last")
    trainer.update(rollouts)
    assert tokens == {"last": 2 * rollouts.mask.sum()}


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("gpt2", {}),
        ("llama", {"critic": "separate"}),
        ("t5", {"name": "nlpo"}),
        ("gpt_neox", {"name": "grpo", "samples_per_prompt": 2}),
    ],
)
def test_no_micro_batch_makes_the_host_wait(make_trainer, family, method):
    def waits(rollouts):
        trainer = make_trainer(
            family,
            method={**method, "rollouts": rollouts, "batch_size": rollouts},
            generation={"min_new_tokens": 2},
            memory={"micro_batch_tokens": 1},
        )
        sampled = trainer.generate()
        scores = trainer.score(sampled)
        with HostReads() as reads:
            trainer.update(sampled, scores)
        return reads.count

    assert waits(rollouts=4) == waits(rollouts=8) > 0


@pytest.mark.parametrize(
    ("family", "frozen", "trained"),
    [
        ("gpt2", "transformer.h.1.mlp", "transformer.h.2.attn.c_attn"),
        ("t5", "encoder.block.1.layer.1", "decoder.block.2.layer.2"),
        ("t5", "decoder.block.1.layer.2", "decoder.block.2.layer.2"),
    ],
)
def test_frozen_work_is_done_in_sampling_only(make_trainer, family, frozen, trained):
    trainer = make_trainer(family, "top_layers", memory={"micro_batch_tokens": 1})
    rollouts, tokens = trainer.generate(), Counter()
    count_tokens(trainer.model.get_submodule(frozen), tokens, "frozen")
    count_tokens(trainer.model.get_submodule(trained), tokens, "trained")
    trainer.update(rollouts, trainer.score(rollouts))
    sequences = rollouts.sequences
    read = sum(lengths(sequences)) - 6 if family == "gpt2" else sequences.mask.sum()
    assert tokens == {"trained": 2 * read}  # once an epoch: the policy has no pass of its own


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_the_reference_stores_only_what_trains(make_trainer, family, way):
    net = network(make_trainer(family, way))
    policy = {p.data_ptr() for p in net.policy.parameters()}
    own = sum(p.numel() for p in net.reference.parameters() if p.data_ptr() not in policy)
    trained = sum(p.numel() for p in net.policy.parameters() if p.requires_grad)
    assert own == (0 if way == "lora" else trained)


def test_a_separate_critic_shares_the_frozen_weights(make_trainer):
    net = network(make_trainer("llama", "top_layers", method={"critic": "separate"}))
    for ours, theirs in zip(net.policy.parameters(), net.critic.parameters(), strict=True):
        assert (ours is theirs) != ours.requires_grad


def test_every_pass_goes_through_the_root_module(make_trainer):
    trainer = make_trainer("t5", method={"critic": "separate"})
    net, depth, outside = network(trainer), [], []
    net.register_forward_pre_hook(lambda *_: depth.append(1))
    net.register_forward_hook(lambda *_: depth.clear())
    for module in net.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda *_: outside.append(not depth))
    step(trainer)
    assert outside and not any(outside)


@pytest.mark.parametrize(
    ("way", "entropy_coef"), [("top_layers", 0), ("top_layers", 0.1), ("full", 0)]
)
def test_the_logits_are_computed_once(make_trainer, way, entropy_coef):
    method = {"batch_size": 6, "update_epochs": 1, "entropy_coef": entropy_coef}
    sections = {"data": {"train": ["abc"]}, "generation": FORCED, "memory": {"head_tokens": 10}}
    trainer = make_trainer("llama", way, method=method, **sections)
    rollouts, positions = trainer.generate(), []

    def count(_head, inputs):
        positions.append(inputs[0].shape[1] * torch.is_grad_enabled())

    trainer.model.lm_head.register_forward_pre_hook(count)
    trainer.update(rollouts)
    assert sum(positions) == 60
