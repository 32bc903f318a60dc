"""NLPO against masks that are worked out from plain transformers models."""

from collections import Counter
from copy import deepcopy

import pytest
import torch

import plain
import tiny
from driving import allowed_sets, network, perturb, rescored, step, weights
from learning import VOWELS, gap_closed, share_of_vowels, task
from onetrunk import UsageError
from onetrunk.sampling.config import GenerationConfig, MaskConfig
from onetrunk.sampling.restrictions import Restrictions

pytestmark = pytest.mark.rotated

STOPS = tiny.ids_of("xyz.")
NEVER_MASKED = {*range(len(tiny.SPECIAL)), *STOPS}
NUCLEUS = {"top_p": 0.5, "min_tokens": 3}


def vowel_tokens(completion_ids):
    return [sum(token in VOWELS for token in ids) / 4 for ids in completion_ids]


def nlpo(**mask):
    return {"name": "nlpo", "mask": mask}


def by_hand(logits, top_p=None, top_k=None, min_tokens=1):
    ranked = sorted(enumerate(logits.softmax(-1).tolist()), key=lambda entry: -entry[1])
    count = top_k or min_tokens
    while top_p and sum(probability for _, probability in ranked[:count]) < top_p:
        count += 1
    return {token for token, _ in ranked[:count]} | NEVER_MASKED


@torch.no_grad()
def masks_of(model, sequences, **mask):
    pairs = zip(sequences.prompts, sequences.responses, strict=True)
    return [by_hand(row, **mask) for pair in pairs for row in plain.forward(model, *pair)[0]]


def stored_sets(sequences):
    return [set(row.nonzero()[:, 0].tolist()) for row in allowed_sets(sequences)]


def left_by(mask, liked, stop_ids=(), **generation):
    restrict = Restrictions(GenerationConfig(**generation), list(stop_ids), len(liked), mask)
    left = restrict(torch.arange(len(liked)).float()[None], torch.tensor([liked]).log(), 0)
    return left[0].isfinite().nonzero()[:, 0].tolist()


def test_the_mask_by_hand():
    liked = [0.05, 0.4, 0.1, 0.3, 0.15]
    assert left_by(MaskConfig(top_p=0.6, min_tokens=1), liked) == [1, 3]
    assert left_by(MaskConfig(top_p=0.75, min_tokens=1), liked) == [1, 3, 4]
    assert left_by(MaskConfig(top_p=0.1, min_tokens=4), liked) == [1, 2, 3, 4]
    assert left_by(MaskConfig(top_k=2), liked, stop_ids=[0]) == [0, 1, 3]
    # The policy's own top-k chooses among what the mask leaves.
    assert left_by(MaskConfig(top_k=2), liked, top_k=1) == [3]
    assert left_by(MaskConfig(top_k=1), liked, stop_ids=[1], min_new_tokens=1) == [3]


def test_a_nucleus_that_is_wider_than_the_first_guess():
    liked = torch.linspace(2, 1, 20_000, dtype=torch.float64)
    liked /= liked.sum()
    expected = int((liked.cumsum(0) < 0.9).sum()) + 1
    assert len(left_by(MaskConfig(), liked.tolist())) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "t5", "bart"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_sampling_is_renormalised_over_the_mask_policys_choice(make_trainer, family, way):
    trainer = make_trainer(
        family,
        way,
        method=nlpo(**NUCLEUS),
        generation={"temperature": 0.7},
        memory={"micro_batch_tokens": 64},
    )
    assert all(trainer.fast_paths.values())
    start = deepcopy(trainer.model)
    perturb(trainer)
    rollouts = trainer.generate()
    sequences, mask = rollouts.sequences, rollouts.mask
    sets = masks_of(start, sequences, **NUCLEUS)
    assert stored_sets(sequences) == sets != masks_of(trainer.model, sequences, **NUCLEUS)

    pairs = zip(sequences.prompts, sequences.responses, strict=True)
    logits = torch.cat([plain.forward(trainer.model, *pair)[0] for pair in pairs]).detach() / 0.7
    tokens = [token for response in sequences.responses for token in response]
    logprobs, entropy = [], []
    for row, allowed, token in zip(logits, map(sorted, sets), tokens, strict=True):
        inside = row[allowed].log_softmax(-1)
        logprobs.append(inside[allowed.index(token)])
        entropy.append(-(inside.exp() * inside).sum())
    for found in (rollouts, rescored(trainer, sequences, entropy=True)):
        torch.testing.assert_close(found.logprobs[mask], torch.stack(logprobs), atol=1e-4, rtol=0)
        torch.testing.assert_close(found.entropy[mask], torch.stack(entropy), atol=1e-4, rtol=0)


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_the_refresh_changes_the_mask_on_schedule(make_trainer, family, way):
    method = nlpo(top_k=5, refresh_every=2)
    trainer = make_trainer(family, way, [vowel_tokens], method=method, optimizer={"lr": 2e-2})
    models, followed = [], []
    for _ in range(5):
        models.append(deepcopy(trainer.model))
        rollouts = trainer.generate()
        stored = stored_sets(rollouts.sequences)
        masks = [masks_of(model, rollouts.sequences, top_k=5) for model in models]
        followed.append([updates for updates, mask in enumerate(masks) if mask == stored])
        assert trainer.update(rollouts)["sampler_gap"] < 1e-3
    assert followed == [[0], [0], [2], [2], [4]]


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize(
    "mask", [{"top_p": 1}, {"top_k": 99}, {"top_p": 1 - 1e-9, "min_tokens": 1}]
)
def test_a_full_mask_is_ppo(make_trainer, family, mask):
    common = {"optimizer": {"eps": 1e-4}}
    ppo, masked = (
        make_trainer(family, **common),
        make_trainer(family, method=nlpo(**mask), **common),
    )
    for _ in range(3):
        assert masked.generate().completion_ids == ppo.generate().completion_ids
        assert step(masked)["loss"] == pytest.approx(step(ppo)["loss"], abs=1e-5)
    trained = weights(masked)
    for name, expected in weights(ppo).items():
        torch.testing.assert_close(trained[name], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "frozen"),
    [("gpt2", "transformer.h.1.mlp"), ("t5", "encoder.block.1"), ("t5", "decoder.block.1.layer.2")],
)
def test_the_mask_policy_repeats_no_frozen_work(make_trainer, family, frozen):
    calls = Counter()
    for method in ({"name": "ppo"}, nlpo(**NUCLEUS)):
        forced = {"min_new_tokens": 10}
        trainer = make_trainer(family, "top_layers", method=method, generation=forced)
        trainer.model.get_submodule(frozen).register_forward_hook(
            lambda *_, name=method["name"]: calls.update([name])
        )
        trainer.generate()
    assert calls["nlpo"] == calls["ppo"] > 0


@pytest.mark.full
@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.full) for s in (1, 2))])
@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_it_learns(make_trainer, family, seed):
    sections = task(3e-3, seed, **nlpo(top_p=0.9, min_tokens=5, refresh_every=3))
    assert gap_closed(make_trainer(family, "full", [share_of_vowels], **sections), 25) >= 0.5


def test_the_mask_policy_runs_in_sampling_only(make_trainer):
    trainer, calls = make_trainer(method=nlpo(**NUCLEUS)), []
    network(trainer).mask_policy.model.register_forward_hook(lambda *_: calls.append(1))
    rollouts = trainer.generate()
    assert calls
    calls.clear()
    trainer.update(rollouts)
    assert not calls


@pytest.mark.parametrize("generation", [{}, {"temperature": 0}, {"beams": 2}])
def test_evaluation_is_the_exported_models_unless_the_mask_is_asked_for(make_trainer, generation):
    def completions(method):
        trainer = make_trainer(
            method=method, data={"eval": tiny.PROMPTS}, evaluation={"generation": generation}
        )
        generator = torch.Generator().manual_seed(0)
        for weight in trainer.model.parameters():
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
        return [sample["completion"] for sample in trainer.evaluate().samples]

    unmasked = completions({"name": "ppo"})
    assert completions(nlpo(top_k=2)) == unmasked
    assert completions(nlpo(top_k=2, in_evaluation=True)) != unmasked


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (nlpo(top_k=5, top_p=0.9), "method.mask: set one of top_p and top_k"),
        (nlpo(top_p=None), "method.mask: set one of top_p and top_k"),
        (nlpo(top_k=5, min_tokens=6), r"min_tokens \(6\) is above top_k \(5\)"),
        (nlpo(top_k=0), "method.mask.top_k"),
        ({"mask": {}}, "ppo does not take this key. It is for: nlpo"),
    ],
)
def test_a_mask_that_makes_no_sense_is_refused(make_trainer, method, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(method=method)
