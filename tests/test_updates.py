"""What updates do to a model: it learns, it is held near the reference, and it survives faults."""

import math
from statistics import fmean

import pytest
import torch
from torch.testing import assert_close

import plain
from driving import first_gradient, network, perturb, step, weights
from learning import VOWELS, gap_closed, share_of_vowels, task
from onetrunk.model.network.passes import LogProbPass


def each_vowel(completion_ids):
    return [[(token in VOWELS) / len(ids) for token in ids] for ids in completion_ids]


def constant(completions):
    return [0.0] * len(completions)


@pytest.mark.full
@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.full) for s in (1, 2))])
@pytest.mark.parametrize(
    ("family", "way", "critic", "reward"),
    [
        ("gpt2", "full", "shared", share_of_vowels),
        ("llama", "lora", "separate", share_of_vowels),
        ("bart", "top_layers", "shared", each_vowel),
    ],
)
def test_it_learns_and_a_control_does_not(make_trainer, family, way, critic, reward, seed):
    def trainer(lr):
        return make_trainer(family, way, [reward], **task(lr, seed, critic=critic))

    assert gap_closed(trainer(lr=3e-3 if way == "full" else 1e-2), steps=25) >= 0.5
    assert gap_closed(trainer(lr=0), steps=2) == 0


@pytest.mark.full
@pytest.mark.parametrize("restriction", [{}, {"top_p": 0.95}], ids=str)
def test_the_kl_penalty_pulls_a_perturbed_policy_back(make_trainer, restriction):
    trainer = make_trainer(
        rewards=[constant],
        method={"rollouts": 48, "batch_size": 24, "kl": {"coef": 0.1}},
        generation={"max_new_tokens": 4, "stop_ids": [], **restriction},
    )
    perturb(trainer)
    kl = [step(trainer)["kl"] for _ in range(20)]
    assert fmean(kl[-3:]) < 0.5 * fmean(kl[:3])


@pytest.mark.parametrize("restricted", [False, True])
def test_the_logged_figures_are_those_of_the_rollouts(make_trainer, saved_model, restricted):
    trainer = make_trainer(generation={"temperature": 0.7, "top_k": 9 if restricted else None})
    perturb(trainer)
    rollouts = trainer.generate()
    scores, sequences = trainer.score(rollouts), rollouts.sequences
    k = plain.logprobs(trainer.model, sequences, 0.7)
    k -= plain.logprobs(plain.load(saved_model("gpt2")), sequences, 0.7)
    metrics = trainer.update(rollouts, scores)
    kl = ((-k).exp() - 1 + k if restricted else k).sum().item() / 6
    assert metrics["kl"] == pytest.approx(kl, rel=1e-4)
    assert metrics["reward"] == pytest.approx(fmean(scores.by_name["vowels"]))
    assert metrics["response_tokens"] == pytest.approx(fmean(map(len, sequences.responses)))
    assert metrics["truncated"] == pytest.approx(1 - fmean(rollouts.finished.tolist()))
    assert metrics["entropy"] == pytest.approx(rollouts.entropy[rollouts.mask].mean().item())


def test_the_sampler_gap_shows_a_disagreement(make_trainer, caplog):
    trainer = make_trainer(method={"batch_size": 6})
    rollouts = trainer.generate()
    rollouts.logprobs[4, 0] += 0.25
    gap = trainer.update(rollouts, trainer.score(rollouts))["sampler_gap"]
    assert gap == pytest.approx(0.25, abs=1e-4)
    assert "off-policy" in caplog.text


def test_nan_in_padded_slots_changes_nothing(make_trainer):
    clean, dirty = make_trainer(), make_trainer()
    step(clean)
    rollouts = dirty.generate()
    scores = dirty.score(rollouts)
    assert not rollouts.mask.all()
    for name in ("logprobs", "unrestricted_logprobs", "entropy", "values"):
        getattr(rollouts, name)[~rollouts.mask] = math.nan
    assert all(map(math.isfinite, dirty.update(rollouts, scores).values()))
    assert_close(weights(dirty), weights(clean), atol=0, rtol=0)


def test_updates_stop_before_the_step_that_would_pass_the_kl_target(make_trainer):
    early = make_trainer(method={"batch_size": 6, "update_epochs": 5, "update_kl_target": 1e-7})
    once = make_trainer(method={"batch_size": 6, "update_epochs": 1})
    for _ in range(2):  # the dropped gradient must not leak into the next step
        assert step(early)["updates"] == step(once)["updates"] == 1
    assert_close(weights(early), weights(once), atol=0, rtol=0)
    assert step(make_trainer(method={"update_kl_target": 10}))["updates"] == 4


def test_a_gradient_that_is_not_finite_changes_nothing_and_is_reported(make_trainer, caplog):
    trainer = make_trainer()
    before = weights(trainer)
    with trainer.model.transformer.ln_f.weight.register_hook(lambda grad: grad * math.inf):
        assert step(trainer)["updates"] == 0
    assert "skipped 4 of 4 updates" in caplog.text
    assert_close(weights(trainer), before, atol=0, rtol=0)
    assert step(trainer)["updates"] == 4


def test_gradients_are_clipped_and_their_norm_is_logged_from_before(make_trainer):
    def norm(limit):
        trainer = make_trainer(method=one_batch, optimizer={"max_grad_norm": limit})
        gradient = first_gradient(trainer, trainer.generate())
        return torch.cat([part.flatten() for part in gradient.values()]).norm().item()

    one_batch = {"batch_size": 6, "update_epochs": 1}
    assert norm(0.01) == pytest.approx(0.01, rel=1e-3)
    logged = step(make_trainer(method=one_batch, optimizer={"max_grad_norm": 0.01}))["grad_norm"]
    assert logged == pytest.approx(norm(None), rel=1e-4)


def test_the_optimizer_is_adamw_with_every_setting_applied(make_trainer):
    settings = {"betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.3, "value_head_lr_scale": 4}
    trainer = make_trainer(
        method={"batch_size": 6, "update_epochs": 1},
        optimizer={"lr": 0.02, "warmup_steps": 1, **settings},
    )
    assert trainer._training.runner.engine._optimizer.defaults["fused"]
    expected, moments = weights(trainer), {}
    for count, lr in [(1, 0.01), (2, 0.02)]:
        for name, gradient in first_gradient(trainer, trainer.generate()).items():
            mean, square = moments.get(name, (0, 0))
            mean, square = moments[name] = (mean + gradient) / 2, 0.6 * square + 0.4 * gradient**2
            direction = mean / (1 - 0.5**count) / ((square / (1 - 0.6**count)).sqrt() + 1e-3)
            if name.startswith("value_head"):
                expected[name] -= 4 * lr * direction
            else:
                expected[name] -= lr * (direction + 0.3 * (gradient.ndim > 1) * expected[name])
    assert_close(weights(trainer), expected)


def test_samples_of_one_prompt_differ_and_sit_together(make_trainer):
    rollouts = make_trainer(method={"samples_per_prompt": 3}).generate()
    prompts = [row["prompt"] for row in rollouts.rows]
    assert prompts == [prompts[0]] * 3 + [prompts[3]] * 3 and prompts[0] != prompts[3]
    assert len({tuple(ids) for ids in rollouts.completion_ids}) == 6


def test_the_model_is_left_fit_for_other_optimizers(make_trainer):
    trainer = make_trainer("llama")
    step(trainer)
    outputs = network(trainer)(LogProbPass(trainer.generate().sequences, 1.0, 64))
    outputs.logprobs.sum().backward()
    assert not trainer.model.get_input_embeddings().weight.grad.is_sparse
