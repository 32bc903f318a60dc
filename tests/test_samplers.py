"""Another sampler in place of the local one: only ids and log-probs, and gaps in the loss mask."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from driving import allowed_sets, first_update, perturb
from onetrunk.core.ops.advantages import generalised_advantages, onto_mask
from onetrunk.sampling.base import Request


class Bare:
    """It keeps what any sampler can give, and may mark tokens as an environment's."""

    def __init__(self, trainer, is_policys=None):
        self._local, self._is_policys = trainer._training.sampler, is_policys
        trainer._training.sampler = self
        self.reader, self.syncs = self._local.reader, 0

    def sync_weights(self):
        self.syncs += 1

    def start(self, requests):
        return lambda: self.sample(requests)

    def sample(self, requests):
        found = replace(self._local.sample(requests), cache=None)
        if self._is_policys is None:
            return found
        mask = [list(map(self._is_policys, range(len(ids)))) for ids in found.responses]
        is_chosen = torch.tensor(list(map(self._is_policys, range(found.logprobs.shape[1]))))
        return replace(found, loss_mask=mask, logprobs=found.logprobs.where(is_chosen, torch.nan))


@pytest.mark.parametrize(
    "family, way, method",
    [
        ("gpt2", "top_layers", {"entropy_coef": 0.1}),
        ("t5", "full", {"name": "grpo", "samples_per_prompt": 3}),
    ],
)
def test_what_a_sampler_leaves_out_is_computed(make_trainer, family, way, method):
    sections = {"method": method, "generation": {"temperature": 0.8}}
    local, other = (make_trainer(family, way, **sections) for _ in range(2))
    bare = Bare(other)
    for trainer in (local, other):
        perturb(trainer)
    expected, found = local.generate(), other.generate()
    assert bare.syncs == 1 and found.completions == expected.completions
    for name in ("logprobs", "unrestricted_logprobs", "entropy", "values"):
        assert_close(getattr(found, name), getattr(expected, name), atol=1e-4, rtol=0)
    assert_close(first_update(other, found)[1], first_update(local, expected)[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "sections",
    [
        {"generation": {"top_k": 5, "min_new_tokens": 3}},
        {"generation": {"top_p": 0.7, "temperature": 0.8}},
        {"method": {"name": "nlpo", "mask": {"top_k": 6}}},
    ],
)
def test_the_allowed_sets_are_found_again(make_trainer, sections):
    perturb(trainer := make_trainer(**sections))
    expected = trainer.generate()
    Bare(trainer)
    found = trainer.generate()
    assert torch.equal(allowed_sets(found.sequences), allowed_sets(expected.sequences))
    for name in ("logprobs", "unrestricted_logprobs", "entropy"):
        assert_close(getattr(found, name), getattr(expected, name), atol=1e-4, rtol=0)
    assert trainer.update(found)["sampler_gap"] < 1e-4


def test_a_response_without_a_token_of_the_policys_is_refused(make_trainer):
    trainer = make_trainer()
    Bare(trainer, is_policys=lambda slot: False)
    with pytest.raises(ValueError, match="policy has chosen"):
        trainer.generate()


def test_a_response_goes_on_under_its_key_plus_its_length(make_trainer):
    sampler = make_trainer(generation={"stop_ids": []})._training.sampler
    (whole,) = sampler.sample([Request([2, 7, 8], 5)]).responses
    (rest,) = sampler.sample([Request([2, 7, 8, *whole[:3]], 5 + 3)]).responses
    assert len(whole) > 5 and rest[: len(whole) - 3] == whole[3:]


@pytest.mark.parametrize("name", ["ppo", "grpo", "rloo", "reinforce_pp"])
def test_an_environments_tokens_carry_no_loss_and_lose_no_score(make_trainer, name):
    trainer = make_trainer(method={"name": name, "samples_per_prompt": 3})
    Bare(trainer, is_policys=lambda slot: slot % 3 == 0)
    rollouts = trainer.generate()
    scores = trainer.score(rollouts)
    assert not rollouts.mask[:, 1].any() and not scores.per_token[~rollouts.mask].any()
    assert scores.total.tolist() == pytest.approx(scores.by_name["vowels"])
    metrics, _ = first_update(trainer, rollouts)
    assert metrics["grad_norm"] > 0 and metrics["sampler_gap"] < 1e-4


def test_gae_steps_over_a_gap():
    mask = torch.tensor([[True, False, False, True, False]])
    rewards, values = torch.tensor([[[1.0, 9, 9, 2, 9]], [[0.5, 9, 9, 3, 9]]])
    # The last: 2 - 3. The first: 1 + 0.5 * 3 - 0.5, and 0.5 * 0.8 times the last.
    expected = torch.tensor([[2 - 0.4, 0, 0, -1, 0]])
    assert_close(generalised_advantages(rewards, values, mask, 0.5, 0.8), expected)


@given(st.lists(st.booleans(), min_size=1, max_size=8).filter(any))
def test_scores_move_back_to_the_policys_last_token(flags):
    scores, expected = torch.arange(1.0, len(flags) + 1), torch.zeros(len(flags))
    for slot, score in enumerate(scores):
        earlier = [at for at in range(slot + 1) if flags[at]]
        expected[earlier[-1] if earlier else flags.index(True)] += score
    assert_close(onto_mask(scores[None], torch.tensor([flags]))[0], expected)
