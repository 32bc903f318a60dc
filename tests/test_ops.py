"""The pure mathematics, against hand calculations and plain autograd."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from onetrunk.core.ops.advantages import generalised_advantages, k3, ratio_of, whiten
from onetrunk.core.ops.allowed import AllBut, AtMost, Bits
from onetrunk.core.ops.batching import token_batches
from onetrunk.core.ops.logprobs import token_logprobs
from onetrunk.core.ops.randomness import Stream, draw, sequence_keys
from onetrunk.data.order import epoch_order, prompts_for_step

NAN = math.nan
MASK = torch.tensor([[True, True, True], [True, False, False]])
seeds = st.integers(0, 2**32 - 1)


def keys(count, seed=0):
    return torch.tensor(sequence_keys(count, seed, Stream.ROLLOUTS, 1))


def test_advantages_match_a_hand_calculation_whatever_the_padding_holds():
    rewards = torch.tensor([[0.1, -0.2, 1.0], [2.0, NAN, NAN]])
    values = torch.tensor([[0.5, 0.4, 0.3], [1.5, NAN, NAN]])
    # Deltas: 0.1 + 0.36 - 0.5 = -0.04; -0.2 + 0.27 - 0.4 = -0.33; 1 - 0.3 = 0.7. Decay: 0.72.
    expected = torch.tensor([[-0.04 + 0.72 * 0.174, 0.174, 0.7], [0.5, 0, 0]])
    assert_close(generalised_advantages(rewards, values, MASK, gamma=0.9, lam=0.8), expected)


def test_whitening_counts_real_tokens_only():
    values = torch.tensor([[1.0, 1.0, 5.0], [5.0, NAN, 100.0]])  # mean 3, deviation 2
    assert_close(whiten(values, MASK), torch.tensor([[-1.0, -1, 1], [1, 0, 0]]))
    assert not whiten(torch.full((2, 3), 7.0), MASK).any()


def test_the_mean_of_k3_is_the_kl():
    p, q = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.1, 0.6, 0.3])
    kl = 0.5 * math.log(5) + 0.3 * math.log(0.5) + 0.2 * math.log(2 / 3)
    assert (p * k3((p / q).log())).sum().item() == pytest.approx(kl, rel=1e-5)


def test_log_ratios_of_200_give_finite_gradients():
    log_ratio = torch.tensor([200.0, -200.0], requires_grad=True)
    total = (ratio_of(log_ratio) + k3(log_ratio)).sum()
    total.backward()
    assert total.isfinite() and log_ratio.grad.isfinite().all()


@given(seeds, st.booleans(), st.booleans())
def test_token_logprobs_equal_plain_autograd(seed, restricted, with_entropy):
    torch.manual_seed(seed)
    logits = (3 * torch.randn(5, 11, dtype=torch.float64)).requires_grad_()
    tokens, weights = torch.randint(11, (5,)), torch.randn(2, 5)
    allowed = (torch.rand(5, 11) < 0.5).scatter(1, tokens[:, None], True) if restricted else None
    plain = torch.distributions.Categorical(
        logits=logits.masked_fill(~allowed, -1e9) if restricted else logits
    )
    count = 1 + with_entropy
    found = torch.stack(token_logprobs(logits, tokens, allowed, with_entropy)[:count])
    expected = torch.stack([plain.log_prob(tokens), plain.entropy()][:count])
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad((x * weights[:count]).sum(), logits) for x in (found, expected))
    )


@given(seeds, st.integers(4, 70))
def test_allowed_sets_survive_packing(seed, vocabulary):
    torch.manual_seed(seed)
    any_sets = torch.rand(3, vocabulary) < 0.5
    small = torch.zeros_like(any_sets).scatter(1, torch.randint(vocabulary, (3, 4)), True)
    large = any_sets | ~torch.isin(torch.arange(vocabulary), torch.tensor([0, 3]))
    for codec, sets in [(Bits(), any_sets), (AtMost(4), small), (AllBut((0, 3)), large)]:
        assert torch.equal(codec.unpack(codec.pack(sets), vocabulary), sets)


def test_draws_are_exact_across_blocks_and_independent_across_positions():
    shares = {3: 0.1, 255: 0.2, 256: 0.05, 300: 0.25, 699: 0.4}
    probabilities = torch.zeros(20_000, 700)
    probabilities[:, list(shares)] = torch.tensor(list(shares.values()))
    first, second = (draw(probabilities, keys(20_000), position) for position in (0, 1))
    assert set(first.tolist()) == set(shares)
    for a, p in shares.items():
        for b, q in shares.items():
            count = ((first == a) & (second == b)).sum()
            assert abs(count - 20_000 * p * q) < 4 * math.sqrt(20_000 * p * q)


def test_rounding_noise_does_not_flip_draws():
    torch.manual_seed(0)
    logits = torch.randn(500, 20_000)
    noisy = logits + 1e-5 * torch.randn_like(logits)
    assert torch.equal(*(draw(x.softmax(-1), keys(500), 0) for x in (logits, noisy)))


@given(seeds, st.integers(1, 20))
def test_a_key_does_not_depend_on_how_many_are_made(seed, count):
    assert torch.equal(keys(count, seed), keys(21, seed)[:count])


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 400))
def test_token_batches_hold_each_row_once_within_budget_with_little_padding(lengths, budget):
    batches = token_batches(lengths, budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        sizes = [lengths[index] for index in batch]
        assert len(batch) == 1 or max(sizes) * len(batch) <= budget
        assert max(sizes) * len(batch) - sum(sizes) <= budget / 8


def test_token_batches_fill_the_budget():
    assert token_batches([10, 30, 10, 29, 10], 60) == [[1, 3], [0, 2, 4]]


def test_every_prompt_is_used_once_before_any_is_used_again():
    order = [index for step in range(1, 8) for index in prompts_for_step(7, 2, 0, step)]
    assert sorted(order[:7]) == sorted(order[7:]) == list(range(7))
    assert order[:7] != order[7:]


def test_an_epoch_has_every_rollout_once_and_a_prompts_samples_together():
    first, second = (epoch_order(18, group_size=3, seed=0, step=1, epoch=n) for n in (0, 1))
    assert sorted(first) == sorted(second) == list(range(18)) and first != second
    assert all(first[at] // 3 == first[at - at % 3] // 3 for at in range(18))
    assert first != epoch_order(18, 3, seed=0, step=2, epoch=0)
