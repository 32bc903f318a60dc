"""Sampling with a step of static shape, which is recorded once and replayed."""

import pytest
import torch

import tiny
from driving import assert_same_rollouts, budget, perturb, step
from onetrunk.core.ops import graphs
from onetrunk.model.kv_cache.decoding import Decoding
from onetrunk.sampling import token_loop
from onetrunk.sampling.token_loop import DrawBuffer
from replaying import use_traces_as_graphs

pytestmark = pytest.mark.rotated

LONGER = {"max_new_tokens": 20}
PLAIN = {"cuda_graphs": False}


@pytest.fixture
def traces(monkeypatch):
    return use_traces_as_graphs(monkeypatch)


def both(make_trainer, *args, **sections):
    trainers = make_trainer(*args, **sections), make_trainer(*args, speed=PLAIN, **sections)
    for trainer in trainers:
        perturb(trainer)
    return trainers


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize(
    ("family", "way"),
    [
        *[(family, "top_layers") for family in tiny.FAMILIES if family != "gpt_neo"],
        ("llama", "lora"),
        ("qwen3_5_text", "lora"),
        ("lfm2", "full"),
        ("t5", "full"),
    ],
)
def test_replayed_steps_draw_what_plain_ones_do(make_trainer, traces, family, way):
    replaying, plain = both(make_trainer, family, way, generation=LONGER)
    assert_same_rollouts(replaying.generate(), plain.generate())
    assert replaying.fast_paths["cuda_graphs"] and "cuda_graphs" not in plain.fast_paths
    assert len(traces) == 2  # the check at the start, and one for the whole batch


@pytest.mark.full
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_restrictions_and_leaving_rows_are_replayed(make_trainer, traces, monkeypatch, family):
    monkeypatch.setattr(token_loop, "_STRIDE", 2)
    monkeypatch.setattr(token_loop, "_WORTH_LEAVING", 1)
    replaying, plain = both(
        make_trainer,
        family,
        "top_layers",
        method={"name": "nlpo", "rollouts": 12, "mask": {"top_p": 0.95}},
        generation={**LONGER, "min_new_tokens": 4, "top_k": 35, "top_p": 0.98, "stop": ["a"]},
    )
    assert_same_rollouts(replaying.generate(), plain.generate())
    assert len(traces) > 2
    assert step(replaying)["sampler_gap"] < 1e-4


def test_the_host_reads_tokens_once_a_stride(make_trainer, traces, monkeypatch):
    trainer = make_trainer(generation={"max_new_tokens": 33, "min_new_tokens": 33})
    reads, read = [], DrawBuffer.read
    monkeypatch.setattr(DrawBuffer, "read", lambda *args: reads.append(args[2]) or read(*args))
    trainer.generate()
    assert reads == [8, 8, 8, 8, 1]


@pytest.mark.parametrize("family", ["gpt_neo", "mixtral"])
def test_a_model_that_is_unsafe_to_record_falls_back(make_trainer, traces, family):
    falling_back, plain = both(make_trainer, family)
    assert not traces
    assert not falling_back.fast_paths["cuda_graphs"]
    assert_same_rollouts(falling_back.generate(), plain.generate())


def test_a_replay_that_goes_wrong_is_noticed_at_the_start(
    make_trainer, traces, monkeypatch, caplog
):
    append = Decoding.append
    # What Python reads while recording stays as it was.
    monkeypatch.setattr(
        Decoding, "append", lambda self, ids: append(self, torch.tensor(ids.tolist()))
    )
    falling_back, plain = both(make_trainer)
    assert not falling_back.fast_paths["cuda_graphs"] and "cuda_graphs is not exact" in caplog.text
    assert_same_rollouts(falling_back.generate(), plain.generate())


def test_a_step_that_cannot_be_recorded_later_falls_back(make_trainer, traces, caplog):
    falling_back, plain = both(make_trainer)
    falling_back.model.lm_head.register_forward_hook(lambda _m, _x, y: y + 0 * y.sum().item())
    assert_same_rollouts(falling_back.generate(), plain.generate())
    assert not falling_back.fast_paths["cuda_graphs"]
    assert caplog.text.count("makes the host wait") == 1


def test_a_graph_without_room_is_given_up_before_the_batch_shrinks(
    make_trainer, traces, monkeypatch
):
    falling_back, plain = both(make_trainer)
    plan = budget(falling_back).plan

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(graphs, "run_and_record", run_out)
    assert_same_rollouts(falling_back.generate(), plain.generate())
    assert not falling_back.fast_paths["cuda_graphs"] and budget(falling_back).plan == plan


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: bool(x.all()),
        lambda x: x.to("meta"),
    ],
)
def test_waiting_for_the_device_is_refused_while_recording(work):
    with pytest.raises(graphs.NotReplayableError), graphs.RefusingToWait():
        work(torch.ones(3))
