"""The fast paths equal the plain computation, and how work is split never changes the result."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import plain
import tiny
from driving import first_gradient, network, perturb, rescored, step, weights

pytestmark = pytest.mark.rotated

KINDS = ["gpt2", "llama", "t5"]  # absolute positions, rotary ones, and an encoder
TEMPERATURE, MINIMUM, TOP_K = 0.8, 2, 20
ONE_BATCH = {"batch_size": 6, "update_epochs": 1}
UNCLIPPED = {"lr": 0, "max_grad_norm": None}


def plain_loss(trainer, rollouts, reference):
    """PPO from its formulas, through the model's own forward pass and torch's own autograd."""
    net, sequences = network(trainer), rollouts.sequences
    stops = [tiny.EOS, *trainer.config.generation.stop_ids]
    scores, rows = trainer.score(rollouts).total.tolist(), []
    for prompt, response, score in zip(sequences.prompts, sequences.responses, scores, strict=True):
        logits, hidden = plain.forward(trainer.model, prompt, response)
        if net.critic is not None:
            hidden = plain.forward(net.critic.model, prompt, response)[1]
        values = net.value_head.linear(F.layer_norm(hidden, hidden.shape[-1:]))[:, 0]
        logits = logits / TEMPERATURE
        logits[:MINIMUM, stops] = -1e9
        logits = logits.masked_fill(logits < logits.topk(TOP_K).values[:, -1:], -1e9)
        logprobs = plain.chosen(logits.log_softmax(-1), response)
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        base = (plain.forward(reference, prompt, response)[0] / TEMPERATURE).log_softmax(-1)
        rewards = (-0.05 * (logprobs - plain.chosen(base, response))).tolist()
        rewards[-1] += score
        following, advantages = [*values.tolist(), 0], [0]
        for t in reversed(range(len(response))):
            advantages.insert(
                0, rewards[t] + following[t + 1] - following[t] + 0.95 * advantages[0]
            )
        rows.append((logprobs, entropy, values, values.new_tensor(advantages[:-1])))
    logprobs, entropy, values, advantages = map(torch.cat, zip(*rows, strict=True))
    returns = advantages + values.detach()
    advantages = (advantages - advantages.mean()) / (advantages.var(correction=0) + 1e-8).sqrt()
    ratio = (logprobs - logprobs.detach()).exp()
    return (-ratio * advantages + 0.5 * (values - returns) ** 2 / 2 - 0.1 * entropy).mean()


@pytest.mark.rotated(at_most=6)
@pytest.mark.parametrize(
    ("family", "way", "critic"),
    [(family, way, "shared") for family in tiny.FAMILIES for way in tiny.WAYS]
    + [(family, way, "separate") for family in ("gpt2", "t5") for way in tiny.WAYS],
)
def test_the_gradient_is_that_of_the_plain_loss(make_trainer, saved_model, family, way, critic):
    trainer = make_trainer(
        family,
        way,
        method={**ONE_BATCH, "entropy_coef": 0.1, "critic": critic},
        generation={"temperature": TEMPERATURE, "min_new_tokens": MINIMUM, "top_k": TOP_K},
        optimizer=UNCLIPPED,
        memory={"micro_batch_tokens": 80, "head_tokens": 4},
    )
    perturb(trainer)
    rollouts = trainer.generate()
    trainable = {n: p for n, p in network(trainer).named_parameters() if p.requires_grad}
    loss = plain_loss(trainer, rollouts, plain.load(saved_model(family)).to(trainer.device))
    expected = torch.autograd.grad(loss, list(trainable.values()))

    found = first_gradient(trainer, rollouts)

    assert_close(found, dict(zip(trainable, expected, strict=True)), atol=2e-5, rtol=1e-3)
    assert max(gradient.abs().max() for gradient in expected) > 0.01


@pytest.mark.parametrize("family", KINDS)
def test_a_row_scores_the_same_alone_and_in_a_padded_batch(make_trainer, family):
    trainer = make_trainer(family)
    perturb(trainer)
    rollouts = trainer.generate()
    assert len(set(map(len, rollouts.completion_ids))) > 1
    together = rescored(trainer, rollouts.sequences, entropy=True)
    for row, mask in enumerate(rollouts.mask):
        alone = rescored(trainer, rollouts.sequences.select([row]), entropy=True)
        for name in ("logprobs", "entropy", "values"):
            expected = getattr(alone, name)[0, mask]
            assert_close(getattr(together, name)[row, mask], expected, atol=2e-5, rtol=0)
            assert_close(getattr(rollouts, name)[row, mask], expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize(
    "memory",
    [
        {"micro_batch_tokens": 1, "sampling_tokens": 1, "head_tokens": 1},
        {"micro_batch_tokens": 70, "sampling_tokens": 120, "head_tokens": 6},
        {"cache_frozen": False},
    ],
    ids=["single", "uneven", "uncached"],
)
def test_splitting_changes_neither_rollouts_nor_gradient(make_trainer, family, memory):
    results = []
    for split in ({}, memory):
        trainer = make_trainer(
            family, "top_layers", method=ONE_BATCH, optimizer=UNCLIPPED, memory=split
        )
        perturb(trainer)
        rollouts = trainer.generate()
        results.append((rollouts.completion_ids, first_gradient(trainer, rollouts)))
    (whole_ids, whole), (split_ids, split) = results
    assert split_ids == whole_ids
    assert_close(split, whole, atol=1e-5, rtol=1e-3)


@pytest.mark.full
def test_splitting_changes_no_weight_beyond_rounding(make_trainer):
    # With its usual eps, Adam would blow up gradients that are zero but for rounding.
    whole, split = (
        make_trainer(memory=memory, optimizer={"eps": 1e-4})
        for memory in ({}, {"micro_batch_tokens": 1, "sampling_tokens": 1, "head_tokens": 3})
    )
    for _ in range(3):
        assert step(split)["reward"] == step(whole)["reward"]
    assert_close(weights(split), weights(whole), atol=1e-5, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("family", ["gpt2", "t5", "bart", "falcon"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_every_ratio_is_one_at_learning_rate_zero_in_spite_of_dropout(make_trainer, family, way):
    trainer = make_trainer(
        family, way, optimizer={"lr": 0}, generation={"top_p": 0.8, "min_new_tokens": 3}
    )
    expected = trainer.generate().completion_ids
    trainer.model.train()  # each of these has dropout of 0.1
    assert trainer.generate().completion_ids == expected
    metrics = step(trainer)
    assert metrics["sampler_gap"] < 1e-5
    assert metrics["update_kl"] < 1e-9 and metrics["clip_fraction"] == 0


@pytest.mark.full
@pytest.mark.parametrize("way", tiny.WAYS)
def test_a_model_that_comes_with_checkpointing_on_samples_and_learns_the_same(make_trainer, way):
    results = []
    for checkpointing in (False, True):
        model = tiny.model("llama").train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        trainer = make_trainer(way=way, model={"name": model, "tokenizer": tiny.tokenizer()})
        assert all(trainer.fast_paths.values())
        step(trainer)
        results.append((trainer.generate().completion_ids, weights(trainer)))
    assert results[0][0] == results[1][0]
    assert_close(results[0][1], results[1][1])


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_no_tensor_is_made_without_its_device(make_trainer, family):
    trainer = make_trainer(
        family,
        "top_layers",
        data={"eval": tiny.PROMPTS},
        method={"critic": "separate", "entropy_coef": 0.01, "score_scaling": "running"},
        generation={"top_p": 0.9, "min_new_tokens": 2},
        memory={"head_tokens": 4, "micro_batch_tokens": 64},
    )
    step(trainer)  # torch makes the optimizer's own state
    with torch.device("meta"):  # where a tensor without a device would land, and fail
        assert step(trainer)["sampler_gap"] < 1e-4
        assert len(trainer.evaluate().samples) == len(tiny.PROMPTS)
