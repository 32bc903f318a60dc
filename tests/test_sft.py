"""Supervised fine-tuning."""

import json
import math

import pytest
import torch
from torch.testing import assert_close

import onetrunk
import plain
import tiny
from driving import first_gradient, network, perturb
from onetrunk import Trainer, UsageError
from onetrunk.data.order import rows_for_step
from reading import chat

pytestmark = pytest.mark.rotated

ROWS = [*tiny.DEMONSTRATIONS, {"messages": chat("hi", "oh yes", "and why so", "no")}]
UNCLIPPED = {"max_grad_norm": None}


def labelled_batches(tokenizer, is_seq2seq):
    """The rows as transformers takes them, written out by hand."""

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    opening, second = "<s><user>hi</s><assistant>", "<user>and why so</s><assistant>"
    if is_seq2seq:
        turns = [(f"{row['prompt']}</s>", f"{row['completion']}</s>") for row in ROWS[:-1]]
        turns += [(opening, "oh yes</s>"), (f"{opening}oh yes</s>{second}", "no</s>")]
        return [(ids(prompt), ids(reply)) for prompt, reply in turns]
    texts = [[f"<s>{row['prompt']}", f"{row['completion']}</s>"] for row in ROWS[:-1]]
    texts.append([opening, "oh yes</s>", second, "no</s>"])
    return [
        (
            ids("".join(parts)),
            [token if at % 2 else -100 for at, part in enumerate(parts) for token in ids(part)],
        )
        for parts in texts
    ]


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "t5", "bart"])
@pytest.mark.parametrize("memory", [{}, {"micro_batch_tokens": 1, "head_tokens": 3}])
def test_loss_and_gradient_are_those_of_transformers(make_offline, saved_model, family, memory):
    data = {"train": ROWS, "eval": ROWS, "chat": False}
    sections = {"model": {"name": saved_model(family, chats=True)}, "optimizer": UNCLIPPED}
    trainer = Trainer(make_offline("sft", family, data=data, memory=memory, **sections))
    model = plain.load(saved_model(family))
    nats = tokens = 0
    for ids, labels in labelled_batches(trainer.tokenizer, model.config.is_encoder_decoder):
        count = sum(label != -100 for label in labels)
        nats += count * model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        tokens += count
    (nats / tokens).backward()
    assert trainer.evaluate().metrics == {"eval/loss": pytest.approx(nats.item() / tokens, 1e-5)}
    expected = {f"policy.model.{name}": p.grad for name, p in model.named_parameters()}
    assert_close(first_gradient(trainer), expected, atol=2e-5, rtol=1e-3)


def test_there_is_one_model_and_logits_only_where_the_loss_is(make_offline):
    model = {"tokenizer": tiny.chat_tokenizer()}
    trainer = Trainer(make_offline("sft", model=model, data={"train": ROWS[-1:]}))
    assert set(network(trainer).parameters()) == set(trainer.model.parameters())
    positions = []
    trainer.model.lm_head.register_forward_hook(lambda _, __, y: positions.append(y.shape[-2]))
    trainer.update()
    assert sum(positions) == len("oh yes") + len("no") + 2


def test_with_pad_equal_to_eos_the_end_is_still_learned(make_offline):
    losses = [
        Trainer(make_offline("sft", model={"tokenizer": tokenizer})).update()["loss"]
        for tokenizer in (tiny.tokenizer(), tiny.tokenizer(pad_token="</s>"))
    ]
    assert losses[0] == losses[1]


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_it_learns_to_answer_and_to_stop(make_offline, family):
    rows = [{"prompt": prompt, "completion": f"{prompt[0]}ok"} for prompt in ("ab", "cde", "f")]
    config = make_offline(
        "sft",
        family,
        data={"train": rows, "eval": rows},
        evaluation={"metrics": ["exact_match", "perplexity"], "generation": {"temperature": 0}},
        optimizer={"lr": 5e-3},
        run={"epochs": 60},
    )
    first, *_, last = onetrunk.train(config).metrics
    assert (first["eval/initial/exact_match"], last["eval/exact_match"]) == (0, 1)
    assert last["eval/truncated"] == 0
    assert last["eval/perplexity"] == pytest.approx(math.exp(last["eval/loss"]))


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_the_saved_model_is_the_trained_one_and_starts_the_next_stage(
    make_offline, make_trainer, family, way
):
    trainer = Trainer(make_offline("sft", family, way))
    trainer.update()
    perturb(trainer)
    folder = trainer.save()
    assert not (folder / "critic").exists()
    rollouts = make_trainer(family, model={"name": folder.parent}).generate()
    expected = plain.logprobs(trainer.model, rollouts.sequences)
    assert_close(rollouts.logprobs[rollouts.mask], expected, atol=1e-4, rtol=0)


def test_an_epoch_has_each_row_once():
    batches = [rows_for_step(7, 3, 0, step) for step in range(1, 7)]
    assert list(map(len, batches)) == [3, 3, 1] * 2
    epochs = [[row for batch in batches[at : at + 3] for row in batch] for at in (0, 3)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(7)) and epochs[0] != epochs[1]


@pytest.mark.parametrize(
    ("run", "steps"),
    [({}, 2), ({"epochs": 2.5}, 5), ({"steps": 7}, 7), ({"steps": 7, "epochs": 2}, 4)],
)
def test_the_run_ends_by_steps_or_epochs(make_offline, run, steps):
    assert Trainer(make_offline("sft", run=run, method={"batch_size": 4})).steps == steps


@pytest.mark.parametrize("method", ["sft", "reward"])
def test_a_run_repeats_from_its_config_and_by_hand(make_offline, method):
    config = make_offline(method, data={"held_out": 0.3}, run={"steps": 3, "eval_every": 1})
    run = onetrunk.train(config)
    lines = [json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()]
    assert all(
        {"step", "seconds", "loss", "grad_norm", "peak_memory_bytes"} <= set(m) for m in lines
    )
    assert [line["lr"] for line in lines] == pytest.approx([1e-3, 2e-3 / 3, 1e-3 / 3])
    trainer = Trainer(run.dir / "config.yaml")  # which does not evaluate in between
    for line in lines:
        assert trainer.update().items() <= line.items()
    assert trainer.evaluate().metrics.items() <= lines[-1].items()


def test_there_are_no_rollouts(make_offline):
    with pytest.raises(UsageError, match=r"Call update\(\) with no arguments"):
        Trainer(make_offline("sft")).generate()


def test_a_later_stage_with_another_template_is_warned(make_offline, make_trainer, caplog):
    run = onetrunk.train(make_offline("sft", data={"template": "{prompt}:"}))
    make_trainer(model={"name": run.dir}, data={"template": "{prompt}:"})
    make_trainer(model={"name": run.dir})
    assert "was trained with" not in caplog.text
    make_trainer(model={"name": run.dir}, data={"template": "{prompt}"})
    assert "was trained with '{prompt}:'" in caplog.text
