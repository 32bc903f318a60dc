"""When an allocation fails all the same."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import tiny
from driving import budget, step, weights
from onetrunk import Trainer, UsageError
from onetrunk.engine.memory import allocator

MIB = 2**20
STEADY = {"eps": 1e-4}


def run_out():
    torch.empty(2**60, dtype=torch.uint8)


def limit(module, too_large, backward=False):
    """Has the real allocator fail on the inputs that are too large."""

    def check(_module, inputs, output):
        if too_large(inputs[0]):
            if backward:
                output.register_hook(lambda _grad: run_out())
            else:
                run_out()

    module.register_forward_hook(check)


def tokens(hidden):
    return hidden.shape[:-1].numel()


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize(
    ("too_large", "backward", "said"),
    [
        (
            lambda x: not torch.is_grad_enabled() and len(x) > 2,
            False,
            "in sampling. Trying again with memory.sampling_tokens",
        ),
        (lambda x: x.requires_grad and tokens(x) > 60, False, "memory.micro_batch_tokens"),
        (lambda x: x.requires_grad and tokens(x) > 55, True, "in the update. Trying again with"),
    ],
)
def test_the_step_is_done_in_smaller_pieces(make_trainer, caplog, too_large, backward, said):
    sections = {"method": {"name": "nlpo", "mask": {"top_k": 9}}, "optimizer": STEADY}
    sections["memory"] = {"micro_batch_tokens": 400}
    calm, troubled = make_trainer(**sections), make_trainer(**sections)
    limit(troubled.model.transformer.h[1].mlp, too_large, backward)
    for _ in range(2):
        rollouts = troubled.generate()
        assert rollouts.completion_ids == calm.generate().completion_ids
        assert troubled.update(rollouts) == pytest.approx(step(calm), abs=1e-4)
    assert said in caplog.text
    assert_close(weights(troubled), weights(calm), atol=1e-5, rtol=0)


def test_a_partial_gradient_is_dropped(make_offline):
    config = make_offline("sft", optimizer=STEADY, memory={"micro_batch_tokens": 100})
    calm, troubled, passes = Trainer(config), Trainer(config), []
    limit(troubled.model.transformer.h[1].mlp, lambda x: passes.append(x) or len(passes) == 2)
    assert troubled.update() == pytest.approx(calm.update(), rel=1e-5)
    assert len(passes) > 3


def test_rewards_and_evaluation_recover_too(make_offline, make_trainer, caplog):
    Trainer(make_offline("reward")).save("judge")
    sections = {"rewards": [{"model": "judge"}], "data": {"eval": tiny.PROMPTS}}
    calm, troubled = make_trainer(**sections), make_trainer(**sections)
    judge = troubled._training._scorer.scorer_models[0]._classifier.model
    limit(judge.transformer.h[0].mlp, lambda x: tokens(x) > 60)
    assert troubled.evaluate().metrics == pytest.approx(calm.evaluate().metrics, abs=1e-4)
    assert "Ran out of memory in scoring" in caplog.text


def test_checkpointing_is_the_last_resort_and_then_the_cause_is_named(make_trainer):
    trainer = make_trainer()
    before = weights(trainer)
    limit(trainer.model.transformer.h[1].mlp, lambda x: x.requires_grad)
    with pytest.raises(UsageError, match="in the update, even in the smallest pieces"):
        step(trainer)
    assert budget(trainer).plan.checkpointing and budget(trainer).plan.head_tokens == 16
    assert_close(weights(trainer), before, atol=0, rtol=0)


def test_other_errors_are_not_tried_again(make_trainer, caplog):
    trainer = make_trainer()
    limit(trainer.model.transformer.h[1].mlp, lambda x: x @ torch.ones(1, 1))
    with pytest.raises(RuntimeError, match="shapes"):
        step(trainer)
    assert "Ran out" not in caplog.text


def test_running_out_while_loading_is_not_blamed_on_the_files(
    make_trainer, saved_model, monkeypatch
):
    saved_model("gpt2")
    monkeypatch.setattr("onetrunk.model.patches.libraries.safe_open", lambda *_, **__: run_out())
    with pytest.raises(UsageError, match="Ran out of memory while loading"):
        make_trainer()


@pytest.mark.parametrize(
    ("in_use", "raised_to"), [(500, 952), (1000, 1050), (1190, 1152), (1300, 1365)]
)
def test_the_heap_is_trimmed_near_the_ceiling(monkeypatch, caplog, in_use, raised_to):
    memory, trimmed = SimpleNamespace(rss=1500 * MIB), threading.Event()

    def trim():
        memory.rss = in_use * MIB
        trimmed.set()

    monkeypatch.setattr("psutil.Process.memory_info", lambda _self: memory)
    monkeypatch.setattr(allocator, "trim", trim)
    ceiling = allocator.Ceiling(size=1000 * MIB, limit=1200 * MIB)
    with ceiling.held():
        assert trimmed.wait(60)
    assert ceiling._size == raised_to * MIB
    assert ("above memory.limit" in caplog.text) == (in_use > 1200)
