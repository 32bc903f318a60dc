"""DPO against hand calculations and the plain computation."""

import logging
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.testing import assert_close

import plain
import tiny
from driving import budget, first_update, network, perturb
from onetrunk import Trainer, UsageError
from onetrunk.core.types import Text
from onetrunk.methods.dpo import DPO, DPOConfig

pytestmark = pytest.mark.rotated
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("sigmoid", [math.log(4 / 3), math.log(2), 100]), ("ipo", [1.4333, 1, 201**2])],
)
def test_the_loss_matches_a_hand_calculation(loss, expected):
    # The chosen side leads by 2 log 3, by 0 and by -200.
    reference = tensor([[-4.0, -6.0], [-1.0, -9.0], [-1.0, -201.0]])
    totals = tensor([[-4 + math.log(3), -6 - math.log(3)], [-2.0, -10.0], [-1.0, -1.0]])
    method = DPO(DPOConfig(name="dpo", loss=loss, kl={"coef": 0.5}))
    terms = method.terms(SimpleNamespace(totals=lambda _: totals), [], {"reference": reference})
    assert terms.loss.tolist() == pytest.approx(expected, rel=1e-4)
    assert terms.logged["accuracy"].tolist() == [1, 0.5, 0]
    assert terms.logged["margin"].tolist() == pytest.approx([math.log(3), 0, -100], abs=1e-5)
    assert terms.logged["rejected_score"][1] == -0.5


def test_simpo_compares_means_and_asks_for_a_margin():
    config = DPOConfig(name="dpo", loss="simpo", target_margin=1)
    model = SimpleNamespace(totals=lambda _: tensor([[-2.0, -6.0], [-3.0, -2.0]]), device=CPU)
    # Means of -1 and -1.5, and of -3 and -1. The slot that is given counts for nothing.
    pairs = [
        [Text([1], [2] * 2, []), Text([1], [2] * 5, [3])],
        [Text([1], [2], []), Text([1], [2] * 2, [])],
    ]
    method = config.build([])
    terms = method.terms(model, pairs, method.targets(model, pairs, []))
    assert terms.loss.tolist() == pytest.approx([math.log(2), math.log(1 + math.exp(5))])
    assert terms.logged["margin"].tolist() == [1, -4]
    with pytest.raises(ValueError, match="target_margin has no effect with loss: sigmoid"):
        DPOConfig(name="dpo", target_margin=1)


def test_simpo_loads_no_reference(make_offline):
    trainer = Trainer(make_offline("dpo", method={"loss": "simpo"}, data={"eval": tiny.PAIRS}))
    assert network(trainer).reference is None and budget(trainer).job.reference is None
    assert trainer.evaluate().metrics["eval/loss"] == pytest.approx(trainer.update()["loss"])


def plain_losses(model, reference):
    def total(scorer, pair, side):
        prompt = tiny.ids_of(pair["prompt"])
        prompt = [*prompt, tiny.EOS] if model.config.is_encoder_decoder else [tiny.BOS, *prompt]
        response = [*tiny.ids_of(pair[side]), tiny.EOS]
        logits = plain.forward(scorer, prompt, response)[0]
        return plain.chosen(logits.log_softmax(-1), response).sum()

    def lead(scorer):
        return torch.stack(
            [total(scorer, p, "chosen") - total(scorer, p, "rejected") for p in tiny.PAIRS]
        )

    return -F.logsigmoid(0.1 * (lead(model) - lead(reference).detach()))


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_loss_gradient_and_evaluation_are_the_plain_ones(make_offline, saved_model, family, way):
    sections = {
        "data": {"eval": tiny.PAIRS},
        "optimizer": {"lr": 0, "max_grad_norm": None},
        "memory": {"micro_batch_tokens": 90, "head_tokens": 6},
    }
    trainer = Trainer(make_offline("dpo", family, way, **sections))
    start = trainer.evaluate().metrics
    assert start["eval/loss"] == pytest.approx(math.log(2), abs=1e-5)
    perturb(trainer)
    losses = plain_losses(trainer.model, plain.load(saved_model(family)))
    trainable = {n: p for n, p in network(trainer).named_parameters() if p.requires_grad}
    expected = torch.autograd.grad(losses.mean(), list(trainable.values()))

    held_out = trainer.evaluate().measurements["loss"].per_sample
    metrics, found = first_update(trainer)

    assert held_out == pytest.approx(losses.tolist(), abs=1e-4)
    assert metrics["loss"] == pytest.approx(losses.mean().item(), abs=1e-4)
    assert_close(found, dict(zip(trainable, expected, strict=True)), atol=5e-5, rtol=1e-3)


def test_rewards_judge_its_responses_in_evaluation(make_offline):
    sections = {"data": {"eval": tiny.PAIRS}, "generation": {"max_new_tokens": 4}}
    trainer = Trainer(make_offline("dpo", rewards=[{"metric": "length"}], **sections))
    assert {"eval/reward", "eval/kl", "eval/accuracy"} <= trainer.evaluate().metrics.keys()


def test_pairs_that_a_cut_makes_equal_are_dropped_and_counted(make_offline, caplog):
    rows = [{"prompt": "a", "chosen": "so so", "rejected": rejected} for rejected in ("so", "no")]
    cut = {"max_completion_tokens": 2}
    with caplog.at_level(logging.WARNING):
        Trainer(make_offline("dpo", data={"train": rows, **cut}))
    assert "dropped 1 of 2 pairs whose sides read the same" in caplog.text
    with pytest.raises(UsageError, match="no row is left"):
        Trainer(make_offline("dpo", data={"train": rows[:1], **cut}))


def test_chat_pairs_are_written_as_demonstrations_are(make_offline):
    def said(text):
        return [{"role": "user", "content": "why"}, {"role": "assistant", "content": text}]

    pairs = [{"chosen": said("so"), "rejected": said("no")}]
    dpo = Trainer(make_offline("dpo", data={"train": pairs}))
    sft = Trainer(make_offline("sft", data={"train": [said("so"), said("no")]}))
    assert dpo._training._examples[0] == [text for (text,) in sft._training._examples]
