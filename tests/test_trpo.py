"""TRPO against an explicit Fisher matrix, and what it refuses."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import plain
import tiny
from driving import VocabularyRows, network, perturb
from onetrunk import Trainer, UsageError
from onetrunk.config.load import load_config
from onetrunk.core.ops.conjugate_gradient import conjugate_gradient
from onetrunk.engine.weight_space import WeightSpace
from onetrunk.methods.trpo import TRPOConfig
from onetrunk.training.setup import plan_training

pytestmark = pytest.mark.rotated
TRPO = {"name": "trpo", "rollouts": 4, "batch_size": 2, "update_epochs": 1}
PIECES = {"micro_batch_tokens": 40, "head_tokens": 5}


@given(st.integers(1, 6), st.integers(0, 99))
def test_conjugate_gradients_solve_a_system_in_as_many_steps_as_it_has_rows(size, seed):
    draws = torch.randn(size + 1, size, generator=torch.Generator().manual_seed(seed)).double()
    matrix, target = draws[1:] @ draws[1:].T + torch.eye(size), draws[0]
    for steps in (1, size):
        solution, curvature = conjugate_gradient(matrix.mv, target.clone(), steps)
        assert curvature == pytest.approx((solution @ matrix @ solution).item())
    assert_close(matrix @ solution, target, atol=1e-4, rtol=0)
    assert conjugate_gradient(matrix.mv, 0 * target, 3)[1] == 0


def distributions(model, sequences, temperature=1.0):
    texts = zip(sequences.prompts, sequences.responses, strict=True)
    logits = torch.cat([plain.forward(model, *text)[0] for text in texts])
    return (logits / temperature).log_softmax(-1)


def mean_kl(new, old):
    return (new.exp() * (new - old)).sum(-1).mean()


def plain_copy(trainer):
    model = deepcopy(trainer.model)
    model.set_attn_implementation("eager")
    return model, [weight for weight in model.parameters() if weight.requires_grad]


def flat_gradient(number, weights, **options):
    parts = torch.autograd.grad(number, weights, materialize_grads=True, **options)
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.rotated(at_most=3)
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart", "gemma2", "mixtral"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_a_product_is_that_with_the_hessian_of_the_plain_kl(make_trainer, family, way):
    trainer = make_trainer(family, way, method=TRPO, memory=PIECES, generation={"temperature": 0.7})
    perturb(trainer)
    sequences = trainer.generate().sequences
    space = WeightSpace(trainer._training.runner, sequences, 0.7)
    vector = torch.randn(space.position().shape, generator=torch.Generator().manual_seed(0))
    found = space.fisher_product(vector)

    weights = network(trainer).policy_weights
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        logprobs = distributions(trainer.model, sequences, 0.7)
    slope = flat_gradient(mean_kl(logprobs, logprobs.detach()), weights, create_graph=True)
    expected = flat_gradient(slope @ vector, weights)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("max_kl", "damping", "bonus"), [(0.01, 0.1, 0.5), (1.5, 0.001, 0)])
def test_a_step_is_the_one_that_the_explicit_fisher_matrix_gives(
    make_trainer, max_kl, damping, bonus
):
    options = {"max_kl": max_kl, "cg_damping": damping, "entropy_coef": bonus}
    trainer = make_trainer(
        model={"top_layers": 1, "lora": {"rank": 1, "targets": ["c_attn"]}},
        method=TRPO | options | {"cg_steps": 128, "rollouts": 2},
        generation={"temperature": 0.7},
        memory={"head_tokens": 5},
    )
    perturb(trainer, 0.2)
    rollouts, training = trainer.generate(), trainer._training
    targets, _ = deepcopy(training._algorithm).targets(training.score(rollouts))
    advantages, sequences = targets["advantages"][rollouts.mask], rollouts.sequences
    tokens = [token for response in sequences.responses for token in response]
    model, weights = plain_copy(trainer)
    start = parameters_to_vector(weights).detach()
    old = distributions(model, sequences, 0.7).detach()

    def measure():
        new = distributions(model, sequences, 0.7)
        gains = plain.chosen(new - old, tokens).exp() * advantages
        return (gains - bonus * (new.exp() * new).sum(-1)).mean(), mean_kl(new, old)

    objective, kl = measure()
    gradient = flat_gradient(objective, weights, retain_graph=True)
    slope = flat_gradient(kl, weights, create_graph=True)
    fisher = torch.stack([flat_gradient(entry, weights, retain_graph=True) for entry in slope])
    fisher = fisher.double() + damping * torch.eye(len(start))
    direction = torch.linalg.solve(fisher, gradient.double())
    step = (direction * (2 * max_kl / (direction @ fisher @ direction)).sqrt()).float()
    for attempt in range(10):
        vector_to_parameters(start + 0.8**attempt * step, weights)
        reached, kl = measure()
        if kl < max_kl and reached > objective:
            break

    metrics = trainer.update(rollouts)

    moved = parameters_to_vector(network(trainer).policy_weights) - start
    assert (moved - 0.8**attempt * step).norm() < 2e-3 * step.norm()
    assert metrics["step_share"] == 0.8**attempt
    assert metrics["update_kl"] == pytest.approx(kl.item(), rel=1e-2)
    assert metrics["gain"] == pytest.approx((reached - objective).item(), rel=1e-2)
    assert metrics["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-4)


def test_the_critic_is_fitted_to_the_returns():
    targets = {"returns": torch.tensor([[3.0, 1.0]]), "advantages": torch.zeros(1, 2)}
    terms = TRPOConfig(name="trpo").build().critic_loss(torch.ones(1, 2), targets, None)
    assert terms.loss.tolist() == [[2, 0]]


def test_the_sampler_correction_weighs_the_policys_gradient(make_trainer):
    def grad_norm(weight):
        trainer = make_trainer(method=TRPO | {"cg_steps": 1})
        updater = trainer._training._updater
        updater._weigh_tokens = lambda experience: (experience.mask * weight, {})
        return trainer.update()["grad_norm"]

    assert grad_norm(0.5) == pytest.approx(grad_norm(1.0) / 2, rel=1e-4)


def test_the_head_may_be_all_that_trains(make_trainer):
    lora = {"rank": 2, "targets": ["lm_head"]}
    trainer = make_trainer("llama", model={"lora": lora}, method=TRPO | {"cg_steps": 2})
    assert 0 < trainer.update()["update_kl"] < 0.01


def test_the_limit_holds_for_a_head_that_trains_and_a_long_step_is_shortened(make_trainer):
    options = {"cg_steps": 2, "line_search_shrink": 0.5}
    trainer = make_trainer(method=TRPO | options, generation={"top_k": 9})
    rule = trainer._training._updater._rule
    rule._find_step = lambda *given, find=rule._find_step: 6 * find(*given)
    rollouts = trainer.generate()
    old = distributions(trainer.model, rollouts.sequences)
    metrics = trainer.update(rollouts)
    kl = mean_kl(distributions(trainer.model, rollouts.sequences), old).item()
    assert metrics["update_kl"] == pytest.approx(kl, rel=1e-3)
    assert 0 < kl < 0.01 and metrics["step_share"] == 1 / 8


def test_a_failed_search_restores_the_policy_and_the_optimizer_is_the_critics(make_trainer):
    options = {"max_kl": 1e-30, "line_search_steps": 2, "cg_steps": 1}
    trainer = make_trainer(method=TRPO | options, optimizer={"weight_decay": 0.1})
    before = parameters_to_vector(network(trainer).policy_weights)
    assert trainer.update()["step_share"] == 0
    assert torch.equal(parameters_to_vector(network(trainer).policy_weights), before)
    assert all(weight.grad is None for weight in network(trainer).policy_weights)
    assert network(trainer).value_head.linear.weight.any()
    state = trainer._training.state().tensors["optimizer"]
    assert {name.partition(".")[0] for name in state} == {"critic", "value_head"}


def test_logits_exist_a_chunk_at_a_time(make_trainer, saved_model):
    trainer = make_trainer(
        model={"name": saved_model("gpt2", vocab_size=VocabularyRows.WIDE)},
        method=TRPO | {"rollouts": 8, "cg_steps": 1},
        memory={"head_tokens": 2},
    )
    rollouts = trainer.generate()
    with VocabularyRows() as rows:
        trainer.update(rollouts)
    assert rows.peak <= 2 * 7 < rollouts.mask.sum() / 4


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"distributed": {"engine": "fsdp"}}, "FSDP and DeepSpeed do not allow"),
        ({"distributed": {"zero_stage": 1}}, "FSDP and DeepSpeed do not allow"),
        ({"model": {"precision": "bf16"}}, "model.precision: trpo .* needs fp32"),
        ({"memory": {"checkpointing": True}}, "needs every activation"),
        ({"model": {"load_kwargs": {"attn_implementation": "flex_attention"}}}, "does not allow"),
        ({"method": TRPO | {"critic": "shared"}}, "method.critic"),
        ({"method": TRPO | {"update_kl_target": 0.1}}, "whose limit is max_kl"),
    ],
)
@pytest.mark.rotated(at_most=7)
def test_what_it_cannot_run_on_is_refused(make_config, sections, message):
    with pytest.raises(UsageError, match=message):
        Trainer(make_config(**{"method": TRPO} | sections))


def test_it_is_planned_in_fp32_on_a_gpu(make_config):
    forecast = plan_training(
        load_config(make_config(method=TRPO, memory={"limit": "40GiB"})), "cuda"
    ).forecast
    assert forecast.job.model.numerics.precision == "fp32" and "trust region" in forecast.phases
