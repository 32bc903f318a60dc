"""KTO against a hand calculation and the plain computation, and the rows that it reads."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

import jobs
import onetrunk
import plain
import tiny
from driving import first_update, network
from onetrunk import Trainer, UsageError, cli
from onetrunk.core.types import Text
from onetrunk.data.columns.purposes import labels_of
from onetrunk.methods.kto import KTO, KTOConfig, mismatch

pytestmark = pytest.mark.rotated


@pytest.mark.parametrize(("drift", "z"), [([5.0, -1.0], 2), ([1.0, -3.0], 0)])
def test_the_loss_matches_a_hand_calculation(drift, z):
    batch = [[Text([1], [2], [])], [Text([3], [4], [])]]

    def all_totals(examples, reference):
        return tensor([-9.0, -9.0] if reference else [-9 + d for d in drift])[:, None]

    # Both responses are 2 log 3 above the baseline, which is right for the first alone.
    totals = torch.full((2, 1), -9 + z + 2 * math.log(3))
    model = SimpleNamespace(
        all_totals=all_totals,
        totals=lambda _: totals,
        fit_to_context=lambda text: text,
        device=totals.device,
    )
    method = KTO(KTOConfig(name="kto", kl={"coef": 0.5}, good_weight=2, bad_weight=4))
    targets = method.targets(model, batch, [{"label": True}, {"label": False}])
    terms = method.terms(model, batch, targets)
    assert terms.loss.tolist() == pytest.approx([2 / 4, 4 * 3 / 4])
    assert terms.logged["accuracy"].tolist() == [1, 0]
    assert terms.logged["baseline"].tolist() == [z / 2] * 2


@given(st.lists(st.integers(0, 2), min_size=1, max_size=7))
def test_each_prompt_gets_the_response_to_the_nearest_other_one(prompts):
    crossed = mismatch([Text([prompt], [at], []) for at, prompt in enumerate(prompts)])
    count = len(prompts)
    assert crossed == [
        Text(
            [prompt],
            [next((k % count for k in range(at, -count - 1, -1) if prompts[k] != prompt), at)],
            [],
        )
        for at, prompt in enumerate(prompts if count > 1 else [])
    ]


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_loss_gradient_and_evaluation_are_the_plain_ones(make_offline, saved_model, family, way):
    sections = {
        "data": {"eval": tiny.LABELLED},
        "method": {"good_weight": 3},
        "optimizer": {"lr": 3e-3, "max_grad_norm": None, "schedule": "constant"},
        "memory": {"micro_batch_tokens": 70, "head_tokens": 6},
    }
    trainer, reference = Trainer(make_offline("kto", family, way, **sections)), saved_model(family)
    for _ in range(3):
        trainer.update()

    def log_ratios(shift, reference=plain.load(reference)):  # noqa: B008
        found = []
        for at, row in enumerate(tiny.LABELLED):
            prompt = tiny.ids_of(row["prompt"])
            prompt = [*prompt, tiny.EOS] if family == "t5" else [tiny.BOS, *prompt]
            response = [*tiny.ids_of(tiny.LABELLED[at - shift]["completion"]), tiny.EOS]
            new, old = (
                plain.chosen(plain.forward(model, prompt, response)[0].log_softmax(-1), response)
                for model in (trainer.model, reference)
            )
            found.append((new - old.detach()).sum())
        return torch.stack(found)

    h, z = log_ratios(0), log_ratios(1).mean().item()
    assert z > 0
    is_good = tensor([row["label"] for row in tiny.LABELLED])
    losses = torch.where(is_good, 3 * (0.1 * (z - h)).sigmoid(), (0.1 * (h - z)).sigmoid())
    trainable = {n: p for n, p in network(trainer).named_parameters() if p.requires_grad}
    expected = torch.autograd.grad(losses.mean(), list(trainable.values()))

    held_out = trainer.evaluate().measurements["loss"].per_sample
    metrics, found = first_update(trainer)

    assert held_out == pytest.approx(losses.tolist(), abs=1e-4)
    assert metrics["loss"] == pytest.approx(losses.mean().item(), abs=1e-4)
    assert_close(found, dict(zip(trainable, expected, strict=True)), atol=5e-5, rtol=1e-3)


def test_a_long_response_is_cut_to_fit_after_another_rows_long_prompt(make_offline, saved_model):
    context = plain.load(saved_model("gpt2")).config.n_positions
    long = "a" * (context - 8)
    rows = [
        {"prompt": long, "completion": "b", "label": True},
        {"prompt": "b", "completion": long, "label": False},
    ]
    assert Trainer(make_offline("kto", data={"train": rows})).update()["loss"] == pytest.approx(0.5)


def labels_read(make_offline, **data):
    training = Trainer(make_offline("kto", data=data))._training
    rows = training.data["data.train"]
    assert list(map(len, training._examples)) == [len(labels_of(row)) for row in rows]
    return [label for row in rows for label in labels_of(row)]


def test_labels_are_read_as_spreadsheets_write_them_and_a_pair_has_two(make_offline):
    cells = ["TRUE", "False", "1", "0", " true", "0.0"]
    Path("rows.csv").write_text("prompt,completion,Liked\n" + "".join(f"a,b,{c}\n" for c in cells))
    found = labels_read(make_offline, train="rows.csv", columns={"label": "Liked"})
    assert found == [True, False] * 3
    chat = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "so"}]
    rows = [{"messages": chat, "label": False}, tiny.PAIRS[0] | {"label": None}]
    assert labels_read(make_offline, train=rows) == [False, True, False]


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ({}, "no column 'label'"),
        ({"label": None}, "'label' is null"),
        *(({"label": value}, "should be true or false") for value in (0.7, -1, "good")),
    ],
)
def test_a_doubtful_label_is_refused(make_offline, label, message):
    with pytest.raises(UsageError, match=message):
        Trainer(make_offline("kto", data={"train": [{"prompt": "a", "completion": "b"} | label]}))


def test_lopsided_labels_are_pointed_out_until_the_weights_even_them(warnings):
    rows = [{"label": True}] * 5 + [{"label": False}]
    KTOConfig(name="kto", bad_weight=4).build(rows)
    assert not warnings()
    KTOConfig(name="kto").build(rows)
    assert "5 good responses and 1 bad" in warnings()[0]


def test_a_bad_completion_is_no_reference(make_offline, capsys):
    labels = zip(["ab", "cd", "ef"], [1, 0, True], strict=True)
    rows = [{"prompt": prompt, "completion": "so", "label": label} for prompt, label in labels]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sections = {"data": {"eval": "rows.jsonl"}, "evaluation": {"metrics": ["chrf"]}}
    run = onetrunk.train(make_offline("kto", run={"dir": "run", "steps": 1}, **sections))
    assert {sample["prompt"] for sample in jobs.lines("run/samples.jsonl")} == {"ab", "ef"}
    capsys.readouterr()
    cli.main(["eval", "run", "--data", "rows.jsonl", "--json"])
    (model,) = json.loads(capsys.readouterr().out)["models"]
    assert model["rows"] == 2
    assert model["metrics"]["chrf"]["value"] == pytest.approx(run.metrics[-1]["eval/chrf"])
