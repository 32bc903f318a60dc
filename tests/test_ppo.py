"""PPO's targets and loss against hand calculations."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from driving import all_scored
from onetrunk.core.types import Outputs
from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.optimizer import lr_factor
from onetrunk.methods.online import Experience
from onetrunk.methods.ppo import PPOConfig

NAN = math.nan
MASK = tensor([[True, True], [True, False]])


def ppo(**options):
    return PPOConfig(name="ppo", **options).build()


def experience(scores=((0.0, 1.0), (3.0, 0.0)), finished=(True, True), kl=0.0):
    rollouts = SimpleNamespace(
        logprobs=tensor([[-1.0, -2.0], [-0.5, NAN]]), mask=MASK, finished=tensor(finished)
    )
    reference = tensor([[-1.5, -1.0], [-2.5, NAN]])
    values = tensor([[0.2, 0.4], [1.0, NAN]])
    return Experience(rollouts, all_scored(tensor(scores)), reference, values, kl)


def shaping(**options):
    """With no discount or KL penalty, the returns are the rewards themselves."""
    return ppo(gamma=0, kl={"coef": 0}, **options)


def returns(method, **facts):
    return method.targets(experience(**facts))[0]["returns"][MASK].tolist()


def test_targets_match_a_hand_calculation():
    options = {"kl": {"coef": 0.1}, "gamma": 0.5, "gae_lambda": 0.8}
    # Rewards: -0.05, 1.1 | 2.8. Deltas: -0.05 + 0.2 - 0.2 = -0.05, 0.7 | 1.8.
    advantages = tensor([-0.05 + 0.4 * 0.7, 0.7, 1.8])
    raw, _ = ppo(**options, whiten_advantages=False).targets(experience())
    white, _ = ppo(**options).targets(experience())
    assert_close(raw["advantages"][MASK], advantages)
    assert_close(white["advantages"][MASK], (advantages - 0.91) / math.sqrt(1.2986 / 3))
    for targets in (raw, white):
        assert_close(targets["returns"][MASK], tensor([0.43, 1.1, 2.8]))


def test_loss_and_gradient_match_a_hand_calculation():
    logprobs = tensor([[1.5, 1.5, 0.5, 0.5, 1.1]]).log().requires_grad_()
    values = tensor([[0.5, 0.5, -0.5, 0.1, 0.0]], requires_grad=True)
    targets = {
        "logprobs": torch.zeros(1, 5),
        "values": torch.zeros(1, 5),
        "advantages": tensor([[2.0, -2.0, 2.0, -2.0, 1.0]]),
        "returns": tensor([[1.0, 0.0, 1.0, 1.0, 0.0]]),
    }
    method = ppo(value_coef=2, entropy_coef=0.1)
    terms = method.loss(Outputs(logprobs, torch.full((1, 5), 3.0), values), targets, None)

    policy = tensor([[-2.4, 3.0, -1.0, 1.6, -1.1]])
    value = tensor([[0.64, 0.25, 2.25, 0.81, 0.0]]) / 2
    assert_close(terms.logged["policy_loss"], policy)
    assert_close(terms.logged["value_loss"], value)
    assert_close(terms.loss, policy + 2 * value - 0.3)
    assert terms.logged["clip_fraction"].tolist() == [[1, 1, 1, 1, 0]]
    assert terms.logged["update_kl"][0, 0].item() == pytest.approx(0.5 - math.log(1.5))
    terms.loss.sum().backward()
    assert_close(logprobs.grad, tensor([[0.0, 3.0, -1.0, 0.0, -1.1]]))
    assert_close(values.grad, tensor([[0.0, 1.0, -3.0, -1.8, 0.0]]))

    unclipped = ppo(value_clip=None).loss(Outputs(logprobs, None, values), targets, None)
    assert unclipped.logged["value_loss"][0, 0].item() == pytest.approx(0.125)


@pytest.mark.parametrize(("kl", "factor"), [(6, 1), (6.6, 1.01), (60, 1.02), (0, 0.98)])
def test_the_kl_coefficient_adapts_once_a_step(kl, factor):
    adaptive, fixed = ppo(kl={"coef": 0.5, "target": 6}), ppo(kl={"coef": 0.5})
    used = [adaptive.targets(experience(kl=kl))[1]["kl_coef"] for _ in range(3)]
    assert used == pytest.approx([0.5, 0.5 * factor, 0.5 * factor**2])
    assert [fixed.targets(experience(kl=kl))[1]["kl_coef"] for _ in range(2)] == [0.5, 0.5]


def test_the_unfinished_penalty_lands_on_the_last_token_of_unfinished_responses():
    method = shaping(unfinished_penalty=0.5)
    assert returns(method, finished=(False, True)) == pytest.approx([0, 0.5, 3], abs=1e-6)
    assert returns(method, finished=(True, False)) == pytest.approx([0, 1, 2.5], abs=1e-6)


def test_score_clipping_limits_each_responses_total():
    scores = ((-1.0, -3.0), (1.5, 0.0))
    assert returns(shaping(score_clip=2), scores=scores) == pytest.approx([-0.5, -1.5, 1.5])


@pytest.mark.parametrize(("scaling", "deviation"), [("first_step", 2), ("running", math.sqrt(10))])
def test_scores_are_scaled_and_not_centred(scaling, deviation):
    method = shaping(score_scaling=scaling)
    assert returns(method, scores=((0, 1.0), (5.0, 0)))[1:] == pytest.approx([0.5, 2.5])
    later = returns(method, scores=((0, -1.0), (7.0, 0)))[1:]  # 1, 5, -1, 7: variance 10
    assert later == pytest.approx([-1 / deviation, 7 / deviation])


def test_equal_scores_are_not_divided_by_zero():
    method = shaping(score_scaling="running")
    assert returns(method, scores=((0, 2.0), (2.0, 0)))[1:] == pytest.approx([2, 2])


def test_first_step_scaling_waits_for_scores_that_vary():
    method = shaping(score_scaling="first_step")
    returns(method, scores=((0, 0.0), (0.0, 0)))
    assert returns(method, scores=((0, 1.0), (5.0, 0)))[1:] == pytest.approx([0.5, 2.5])


def test_the_methods_state_can_be_restored():
    options = {"kl": {"coef": 0.1, "target": 1}, "score_scaling": "running"}
    first, second = ppo(**options), ppo(**options)
    first.targets(experience(kl=5))
    second.load_state_dict(first.state_dict())
    later = ((0, 9.0), (1.0, 0))
    assert returns(second, scores=later) == returns(first, scores=later)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "linear", "warmup_steps": 2}, [1 / 3, 2 / 3, 1, 0.5]),
    ],
)
def test_learning_rate_schedules(options, expected):
    factors = [lr_factor(OptimizerConfig(**options), step, 4) for step in (1, 2, 3, 4)]
    assert factors == pytest.approx(expected, abs=1e-6)
