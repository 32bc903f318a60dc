"""The targets and losses of PPO's relatives against hand calculations, and resampling."""

import logging
import math
from types import SimpleNamespace

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import plain
from driving import all_scored, first_update, network, perturb, rescored, step, weights
from onetrunk import Trainer, UsageError
from onetrunk.config.schema import METHODS
from onetrunk.core.types import Outputs
from onetrunk.methods.online import Experience

NAN = math.nan
# Two prompts with two samples each. The scores total 1, 3 | 2, 2.
MASK = tensor([[1, 1], [1, 0], [1, 1], [1, 0]]).bool()
SCORES = tensor([[0.0, 1.0], [3.0, 0.0], [0.5, 1.5], [2.0, 0.0]])
LOGPROBS = tensor([[-1.0, -2.0], [-0.5, NAN], [-1.0, -1.0], [-3.0, NAN]])
LOG_RATIOS = tensor([[0.5, -1.0], [2.0, NAN], [1.0, 1.0], [0.0, NAN]])  # to the reference
PAIRED = {"rollouts": 4, "samples_per_prompt": 2}


def method(name, **options):
    return METHODS[name](name=name, **options).build()


def targets_of(built, scores=SCORES, values=None):
    rollouts = SimpleNamespace(logprobs=LOGPROBS, mask=MASK, finished=torch.ones(4).bool())
    reference = LOGPROBS - LOG_RATIOS
    return built.targets(Experience(rollouts, all_scored(scores), reference, values, 0.0))[0]


def moved(*ratios):
    """Log-probs at these ratios to the sampled ones."""
    return (LOGPROBS.nan_to_num() + tensor(ratios).log()).requires_grad_()


def test_grpo_measures_a_score_against_its_group():
    scaled = targets_of(method("grpo", **PAIRED))["advantages"]
    assert_close(scaled[:, 0], tensor([-1.0, 1.0, 0.0, 0.0]) / (math.sqrt(2) + 1e-4))
    unscaled = targets_of(method("grpo", **PAIRED, scale_advantages=False))["advantages"]
    assert unscaled[:, 0].tolist() == [-1, 1, 0, 0]


def test_grpos_loss_and_gradient_with_an_asymmetric_clip():
    grpo = method("grpo", **PAIRED, scale_advantages=False, ratio_clip_high=0.4, kl={"coef": 0.1})
    targets, logprobs = targets_of(grpo), moved([0.5, 1.5], [1.3, 1], [1.5, 1], [1, 1])
    free = (LOGPROBS.nan_to_num() - 1).requires_grad_()  # k = -0.5, -2 | 1 | 0, 0 | -1
    terms = grpo.loss(Outputs(logprobs, unrestricted_logprobs=free), targets, MASK)

    k = tensor([-0.5, -2, 1, 0, 0, -1])
    policy, kl = tensor([0.8, 1.5, -1.3, 0, 0, 0]), (-k).exp() - 1 + k
    assert_close(terms.loss[MASK], policy + 0.1 * kl)
    assert terms.logged["clip_fraction"][MASK].tolist() == [1, 1, 0, 1, 0, 0]
    terms.loss[MASK].sum().backward()
    assert_close(logprobs.grad[MASK], tensor([0, 1.5, -1.3, 0, 0, 0]))
    assert_close(free.grad[MASK], 0.1 * (1 - (-k).exp()))


def test_grpo_divides_by_the_tokens_or_by_a_constant_length(make_trainer):
    assert method("grpo").divisor(MASK, 7) == 6
    assert method("grpo", loss_divisor="constant").divisor(MASK, 7) == 28
    options = {"name": "grpo", "samples_per_prompt": 3, "batch_size": 6}
    found = []
    for divisor in ("tokens", "constant"):
        trainer = make_trainer(method=options | {"loss_divisor": divisor})
        perturb(trainer)
        found.append(step(trainer))
    share = found[0]["response_tokens"] / 10
    assert share < 0.9 and found[1]["kl_loss"] == pytest.approx(found[0]["kl_loss"])
    assert found[1]["grad_norm"] == pytest.approx(found[0]["grad_norm"] * share, rel=1e-4)


UNSCALED = {**PAIRED, "scale_advantages": False, "kl": {"coef": 0}}  # advantages -1, 1 | 0, 0


@pytest.mark.parametrize(
    ("ratios", "loss", "gradient"),
    [
        # The first response's ratio is the root of 1.21, and the second's is clipped.
        ([[2, 0.605], [1.5, 9]], [0.55, 0.55, -1.2], [0.55, 0.55, 0]),
        ([[0.5, 0.5], [1.1, 9]], [0.4, 0.4, -1.1], [0, 0, -1.1]),
    ],
)
def test_gspo_clips_one_mean_ratio_and_weighs_each_response_alike(ratios, loss, gradient):
    gspo = method("grpo", **UNSCALED, loss="gspo", ratio_clip=0.2)
    logprobs = moved(*ratios, [1, 1], [1, 1])
    terms = gspo.loss(Outputs(logprobs), targets_of(gspo), MASK)
    assert_close(terms.loss[MASK], tensor([*loss, 0, 0, 0]))
    terms.loss[MASK].sum().backward()
    assert_close(logprobs.grad, tensor([gradient[:2], [gradient[2], 0], [0, 0], [0, 0]]))
    assert gspo.divisor(MASK, 7) == 4 and not gspo.is_tokenwise


def test_cispo_caps_a_tokens_weight_and_keeps_its_gradient():
    cispo = method("grpo", **UNSCALED, loss="cispo")
    logprobs = moved([0.5, 8], [6, 1], [1, 1], [1, 1])
    terms = cispo.loss(Outputs(logprobs), targets_of(cispo), MASK)
    weights = tensor([0.5, 5, -5, 0, 0, 0])
    assert_close(terms.loss[MASK], weights * logprobs[MASK])
    assert terms.logged["clip_fraction"][MASK].tolist() == [0, 1, 1, 0, 0, 0]
    terms.loss[MASK].sum().backward()
    assert_close(logprobs.grad[MASK], weights)
    assert logprobs.grad.isfinite().all()


def test_each_loss_has_its_own_bounds():
    gspo = method("grpo", loss="gspo").config
    assert (gspo.ratio_clip, gspo.ratio_clip_high) == (3e-4, 4e-4)
    assert type(gspo)(**dict(gspo)) == gspo
    with pytest.raises(ValueError, match="ratio_clip has no effect with loss: cispo"):
        method("grpo", loss="cispo", ratio_clip=0.1)
    with pytest.raises(ValueError, match="ratio_cap has no effect with loss: clipped"):
        method("grpo", ratio_cap=2)


@pytest.mark.parametrize("divisor", ["tokens", "sequences"])
def test_an_unfinished_response_is_in_the_baseline_but_not_in_the_loss(make_trainer, divisor):
    options = {"name": "grpo", "rollouts": 12, "samples_per_prompt": 4, "batch_size": 12}
    options |= {"mask_unfinished": True, "kl": {"coef": 0}, "scale_advantages": False}
    trainer = make_trainer(
        method=options | {"loss_divisor": divisor},
        optimizer={"lr": 0, "max_grad_norm": None},
        memory={"head_tokens": 5},
    )
    rollouts = trainer.generate()
    scores, sequences = trainer.score(rollouts).total.view(3, 4), rollouts.sequences
    advantages, finished = (scores - scores.mean(-1, keepdim=True)).flatten(), rollouts.finished
    assert advantages[finished].any() and advantages[~finished].any()
    losses = []
    for at in finished.nonzero()[:, 0].tolist():
        logits, _ = plain.forward(trainer.model, sequences.prompts[at], sequences.responses[at])
        logprobs = plain.chosen(logits.log_softmax(-1), sequences.responses[at])
        loss = -advantages[at] * logprobs
        losses.append(loss if divisor == "tokens" else loss.mean(0, keepdim=True))
    named = dict(network(trainer).named_parameters())
    expected = torch.autograd.grad(torch.cat(losses).mean(), list(named.values()))

    found = first_update(trainer, rollouts)[1]

    assert_close(found, dict(zip(named, expected, strict=True)), atol=1e-5, rtol=1e-3)


def test_masking_needs_responses_that_can_finish(make_trainer):
    with pytest.raises(UsageError, match="lets no response finish"):
        make_trainer(method={"mask_unfinished": True}, generation={"min_new_tokens": 10})


def test_rloo_leaves_one_out_and_has_one_ratio_a_sequence():
    rloo = method("rloo", **PAIRED, kl={"coef": 0.1})
    targets = targets_of(rloo)  # less the penalty: 1.05, 2.8 | 1.8, 2
    assert_close(targets["advantages"][:, 0], tensor([-1.75, 1.75, -0.2, 0.2]))
    logprobs = moved([2, 0.55], [1.5, 9], [1.2, 1.25], [0.5, 9])
    terms = rloo.loss(Outputs(logprobs), targets, MASK)
    assert_close(terms.loss[MASK], tensor([0, 1.1 * 1.75, -1.2 * 1.75, 0, 0.3, -0.1]))
    assert terms.logged["clip_fraction"][MASK].tolist() == [0, 0, 1, 1, 1, 1]
    terms.loss[MASK].sum().backward()
    assert_close(logprobs.grad[MASK], tensor([1.925, 1.925, 0, 0.3, 0.3, -0.1]))
    assert rloo.divisor(MASK, 7) == 4
    four = method("rloo", rollouts=4, kl={"coef": 0})
    assert_close(targets_of(four)["advantages"][:, 0], tensor([1 - 7 / 3, 3 - 5 / 3, 0, 0]))


@pytest.mark.parametrize(
    ("options", "returns"),
    [
        # Rewards: -0.05, 1.1 | 2.8 | 0.4, 1.4 | 2.
        ({}, [1.05, 1.1, 2.8, 1.8, 1.4, 2]),
        ({"gamma": 0.5}, [0.5, 1.1, 2.8, 1.1, 1.4, 2]),
        ({"group_baseline": True}, [-0.95, -0.9, 0.8, -0.2, -0.6, 0]),
    ],
)
def test_reinforce_pp_whitens_the_returns(options, returns):
    built = method("reinforce_pp", **PAIRED, kl={"coef": 0.1}, **options)
    targets, returns = targets_of(built), tensor(returns)
    white = (returns - returns.mean()) / returns.std(correction=0)
    assert_close(targets["advantages"][MASK], white)
    loss = built.loss(Outputs(moved(*[[1.5, 1.5]] * 4)), targets, MASK).loss
    assert_close(loss[MASK], -white * torch.where(white > 0, 1.2, 1.5))


def test_a2c_takes_the_plain_policy_gradient():
    a2c = method("a2c", kl={"coef": 0.1}, gamma=0.5, gae_lambda=1, entropy_coef=0.1)
    targets = targets_of(a2c, values=torch.ones(4, 2))
    returns = tensor([0.5, 1.1, 2.8, 1.1, 1.4, 2])
    outputs = Outputs(torch.full((4, 2), -2.0), torch.full((4, 2), 3.0), torch.zeros(4, 2))
    loss = a2c.loss(outputs, targets, MASK).loss
    assert_close(loss[MASK], 2 * (returns - 1) + returns**2 / 2 - 0.3)


def test_a2c_makes_one_update_of_a_whole_step(make_config):
    config = make_config() | {"method": {"name": "a2c", "rollouts": 20}}
    assert Trainer(config).update()["updates"] == 1


def kept(scores, responses=None, **options):
    flat = tensor(scores, dtype=torch.float32).view(-1, 1)
    rollouts = SimpleNamespace(
        mask=torch.ones_like(flat).bool(),
        finished=torch.ones(len(flat)).bool(),
        completion_ids=responses or [[at] for at in range(len(flat))],
    )
    rft = method("rft", rollouts=len(flat), samples_per_prompt=len(scores[0]), **options)
    targets, _ = rft.targets(Experience(rollouts, all_scored(flat), None, None, 0.0))
    chosen = (rft.chosen(targets, epoch) for epoch in range(rft.config.update_epochs))
    return [[at for at, is_kept in enumerate(epoch) if is_kept] for epoch in chosen]


def test_rft_raises_each_prompts_bar_from_the_first_quantile_to_the_last():
    scores = [[0, 4, 1, 3, 2], [10, 11, 12, 13, 14], [-5, -5, -5, -5, -5]]
    options = {"first_quantile": 0.4, "last_quantile": 1, "update_epochs": 3}
    # The first prompt's bars are 1.6, 2.8 and 4.
    assert kept(scores, **options) == [[1, 3, 4, 7, 8, 9], [1, 3, 8, 9], [1, 9]]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([[0, 0, 0, 0], [1, 1, 1, 1], [0, 0, 1, 0]], [4, 5, 6, 7, 10]),
        ([[0, 0, 0, 0], [0, 0, 1, 0]], [6]),
        ([[0, 0, 0, 1]], [3]),
        ([[2, 2], [2, 2]], []),
    ],
)
def test_rft_learns_no_failure_where_rewards_have_two_values(scores, expected):
    assert kept(scores, first_quantile=0.5, update_epochs=1) == [expected]


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-4, 0), (1e-5, 0.999)])
def test_rft_keeps_the_same_samples_at_any_scale_of_the_rewards(scale, shift):
    scores = tensor([[0, 4, 1, 3, 2], [5, 1, 2, 3, 4]]) * scale + shift
    assert kept(scores.tolist()) == [[1, 3, 5, 9], [1, 5]]


def test_rft_learns_no_wrong_answer_for_being_better_than_an_unfinished_one():
    assert kept([[0, 0, 0, 0, -1, 1], [0, 0, 0, 0, 0, -1]]) == [[5], [5]]


def test_rloos_ratio_starts_at_one_in_bf16(make_trainer, saved_model):
    model = saved_model("llama", max_position_embeddings=256, initializer_range=0.45)
    metrics = make_trainer(
        model={"name": model, "precision": "bf16"},
        method={"name": "rloo", "rollouts": 8, "batch_size": 8, "ratio_clip": 0.02},
        generation={"max_new_tokens": 120, "min_new_tokens": 120},
    ).update()
    assert metrics["sampler_gap"] > 0.02 and metrics["clip_fraction"] == 0


def test_rft_keeps_equal_samples_of_a_prompt_once():
    responses = [[7], [7], [8], [7], [9], [9]]
    assert kept([[1, 1, 0], [1, 0, 0]], responses, update_epochs=1) == [[0, 3]]


def test_rfts_loss_is_the_cross_entropy_of_the_kept_responses(make_trainer, saved_model):
    options = {"name": "rft", "samples_per_prompt": 3, "batch_size": 6, "update_epochs": 1}
    trainer = make_trainer(
        method=options, generation={"top_k": 5}, rewards=[lambda prompts: [0, 1, 0, 0, 0, 1]]
    )
    rollouts = trainer.generate()
    expected = -plain.logprobs(plain.load(saved_model("gpt2")), rollouts.sequences.select([1, 5]))
    metrics = trainer.update(rollouts)
    assert metrics["loss"] == pytest.approx(expected.mean().item(), rel=1e-4)
    assert metrics["kept"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_grpos_gradient_is_that_of_the_plain_loss(make_trainer, saved_model, family):
    options = {"name": "grpo", "samples_per_prompt": 3, "batch_size": 6, "kl": {"coef": 0.5}}
    trainer = make_trainer(
        family,
        method=options,
        generation={"top_k": 9, "temperature": 0.8},
        optimizer={"lr": 0, "max_grad_norm": None},
        memory={"micro_batch_tokens": 40, "head_tokens": 4, "share_prompts": True},
        rewards=[lambda prompts: [0, 1, 2, 5, 1, 3]],
    )
    perturb(trainer)
    rollouts, losses = trainer.generate(), []
    rows = zip(rollouts.sequences.prompts, rollouts.completion_ids, strict=True)
    for (prompt, response), advantage in zip(rows, [-1, 0, 1, 1, -1, 0], strict=True):
        logits = plain.forward(trainer.model, prompt, response)[0] / 0.8
        allowed = logits.masked_fill(logits < logits.topk(9).values[:, -1:], -1e9)
        own = plain.chosen(allowed.log_softmax(-1), response)
        base = plain.forward(plain.load(saved_model(family)), prompt, response)[0].detach() / 0.8
        k = plain.chosen(logits.log_softmax(-1) - base.log_softmax(-1), response)
        losses.append(-advantage * (own - own.detach()).exp() + 0.5 * ((-k).exp() - 1 + k))
    trainable = {n: p for n, p in network(trainer).named_parameters() if p.requires_grad}
    expected = torch.autograd.grad(torch.cat(losses).mean(), list(trainable.values()))
    found = first_update(trainer, rollouts)[1]
    assert_close(found, dict(zip(trainable, expected, strict=True)), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["grpo", "rloo", "reinforce_pp"])
def test_tied_groups_move_nothing_and_are_pointed_out(make_trainer, caplog, name):
    options = {"kl": {"coef": 0}} | ({"group_baseline": True} if name == "reinforce_pp" else {})
    trainer = make_trainer(
        method={"name": name, "samples_per_prompt": 3, **options},
        rewards=[lambda prompts: [0.1 * len(prompt) for prompt in prompts]],
    )
    before = weights(trainer)
    with caplog.at_level(logging.WARNING):
        metrics = step(trainer)
    assert (metrics["tied_groups"], metrics["grad_norm"], metrics["loss"]) == (1, 0, 0)
    assert_close(weights(trainer), before, atol=0, rtol=0)
    assert "each prompt's samples all got one reward" in caplog.text


def parity(completions):
    return [sum(map(ord, text)) % 2 for text in completions]


_RFT = {"name": "rft", "samples_per_prompt": 3}
RESAMPLING = {"name": "grpo", "rollouts": 12, "samples_per_prompt": 2, "batch_size": 6}


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_resampling_replaces_the_tied_groups_and_keeps_the_others(make_trainer, family):
    def trainer_with(rounds, reward=parity):
        sections = {"method": RESAMPLING | {"resample_rounds": rounds}, "generation": {"top_k": 30}}
        return make_trainer(family, "top_layers", rewards=[reward], **sections)

    calls = []

    def counted(completions):
        calls.append(len(completions))
        return parity(completions)

    first, trainer = trainer_with(0).generate(), trainer_with(60, counted)
    rollouts = trainer.generate()
    hits = parity(first.completions)
    staying = [row for row in range(12) if hits[row] != hits[row ^ 1]]
    assert 0 < len(staying) < 12
    assert all(rollouts.completion_ids[row] == first.completion_ids[row] for row in staying)
    assert trainer.score(rollouts).total.tolist() == parity(rollouts.completions)
    assert rollouts.mask.sum(-1).tolist() == list(map(len, rollouts.completion_ids))
    again = rescored(trainer, rollouts.sequences, values=False).logprobs
    assert_close(again[rollouts.mask], rollouts.logprobs[rollouts.mask], atol=1e-4, rtol=0)

    metrics = trainer.update(rollouts)
    assert (metrics["tied_groups"], metrics["reward"]) == (0, 0.5)
    assert metrics["first_reward"] == pytest.approx(sum(hits) / 12)
    assert sum(calls) == 12 + 2 * metrics["resampled_groups"]  # nothing is scored twice


def test_groups_are_tied_by_the_scores_that_are_learned_from():
    rollouts = SimpleNamespace(mask=MASK, finished=tensor([True, True, True, False]))

    def tied(**options):
        return method("grpo", **PAIRED, **options).config.tied_groups(all_scored(SCORES), rollouts)

    assert tied() == [False, True]
    assert tied(unfinished_penalty=1) == [False, False]
    assert tied(score_clip=1) == [True, True]


def test_what_resampling_logs_stays_with_its_rollouts(make_trainer):
    trainer = make_trainer(method=RESAMPLING | {"resample_rounds": 1}, rewards=[parity])
    first, second = trainer.generate(["ab"]), trainer.generate(["cd"])
    assert "first_reward" not in trainer.update(first)
    assert "first_reward" in trainer.update(second)


def test_resampling_gives_up_and_keeps_to_the_prompts_that_were_given(make_trainer):
    trainer = make_trainer(
        method=RESAMPLING | {"resample_rounds": 2}, rewards=[lambda prompts: [1] * len(prompts)]
    )
    rollouts = trainer.generate(["ab", "cd"])
    assert [row["prompt"] for row in rollouts.rows] == ["ab", "ab", "cd", "cd"]
    assert trainer.update(rollouts)["resampled_groups"] == 4


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"method": {"name": "grpo", "samples_per_prompt": 1}}, "samples_per_prompt is at least 2"),
        ({"method": {"name": "reinforce_pp", "group_baseline": True}}, "is at least 2"),
        ({"method": {"name": "rloo", "critic": "shared"}}, "It is for: ppo, nlpo, a2c"),
        ({"method": {"name": "grpo", "beta": 0.1}}, "is method.kl.coef"),
        ({"method": _RFT | {"first_quantile": 0.99}}, "is above last_quantile"),
        ({"method": _RFT | {"update_epochs": 1, "last_quantile": 1}}, "a single update"),
    ],
)
def test_keys_that_cannot_apply_are_refused(make_trainer, sections, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(**sections)


def test_a_method_without_a_critic_has_and_saves_none(make_trainer):
    trainer = make_trainer(method={"name": "reinforce_pp"})
    assert network(trainer).value_head is None and trainer.generate().values is None
    assert not (trainer.save() / "critic").exists()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"name": "dpo", "kl": {"target": 1}}, "kl.target: dpo does not .* for: ppo, nlpo"),
        ({"name": "ilql", "beta": 1}, "generation.guidance, .* method.awac_beta"),
    ],
)
def test_another_papers_key_gets_a_pointer(make_config, section, message):
    with pytest.raises(UsageError, match=message):
        Trainer(make_config() | {"method": section})
