"""Overlapped offload, on streams that put off each copy until something waits for it."""

import weakref
from collections import deque
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from driving import step, weights
from onetrunk import Trainer
from onetrunk.engine.memory import offload
from onetrunk.engine.optimizer import step_from_host

CPU = torch.device("cpu")


def place(tensor):
    return tensor.untyped_storage().data_ptr()


class Stream:
    def __init__(self, gpu):
        self.gpu, self.queue, self.has_waited_until = gpu, deque(), -1

    def wait_stream(self, _computing):
        self.has_waited_until = next(self.gpu.clock)

    def record_event(self):
        now = next(self.gpu.clock)
        return SimpleNamespace(synchronize=lambda: self.synchronize(now))

    def synchronize(self, until=float("inf")):
        while self.queue and self.queue[0][0] < until:
            target, source = (reference() for reference in self.queue.popleft()[1:])
            if target is None or source is None:
                self.gpu.races.append("memory was freed during a copy")
            else:
                target.detach().numpy()[...] = source.detach().numpy()


class Gpu(TorchFunctionMode):
    """The part of CUDA that offload uses. Memory from `empty_like` stands for the device's."""

    def __init__(self):
        super().__init__()
        self.clock, self.streams, self.side = count(), [], None
        self.slabs, self.pinnable = [], float("inf")
        self.held, self.last_used, self.races = {}, {}, []
        self.most_held, self.has_overlapped = 0, False

    def new_stream(self, _device):
        self.streams.append(Stream(self))
        return self.streams[-1]

    @contextmanager
    def on(self, stream):
        self.side = stream
        yield
        self.side = None

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.is_pinned:
            return place(args[0]) in map(place, self.slabs)
        if kwargs.pop("pin_memory", False):
            if sum(map(len, self.slabs)) + args[0] > self.pinnable:
                raise RuntimeError("CUDA error: out of memory")
            self.slabs.append(function(*args, **kwargs))
            return self.slabs[-1]
        if function is torch.Tensor.copy_ and self.side:
            assert kwargs == {"non_blocking": True}
            return self._put_off(*args)
        result = function(*args, **kwargs)
        if function is torch.empty_like and kwargs.get("device") == CPU:
            self.held[place(result)] = result.fill_(99).nbytes
            weakref.finalize(result.untyped_storage(), self.held.pop, place(result))
            self.most_held = max(self.most_held, sum(self.held.values()))
        if function.__name__ not in ("__get__", "__set__"):  # attributes launch no kernel
            for tensor in tree_leaves((args, result)):
                if torch.is_tensor(tensor) and not tensor.is_sparse and place(tensor) in self.held:
                    self.last_used[place(tensor)] = next(self.clock)
        return result

    def _put_off(self, target, source):
        used = max(self.last_used.get(place(t), -1) for t in (target, source) if self._has(t))
        if used > self.side.has_waited_until:
            self.races.append("a copy did not wait for a kernel")
        self.side.queue.append((next(self.clock), weakref.ref(target), weakref.ref(source)))
        self.has_overlapped |= sum(bool(stream.queue) for stream in self.streams) > 1
        return target

    def _has(self, tensor):
        return place(tensor) in self.held


@pytest.fixture
def gpu(monkeypatch):
    """The test enters it."""
    gpu = Gpu()
    computing = SimpleNamespace(wait_event=lambda event: event.synchronize())
    monkeypatch.setattr(torch.cuda, "Stream", gpu.new_stream)
    monkeypatch.setattr(torch.cuda, "stream", gpu.on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _device: computing)
    yield gpu
    assert gpu.races == [] and not any(stream.queue for stream in gpu.streams)


@pytest.fixture
def link(gpu, monkeypatch):
    overlapped = offload.OverlappedLink(CPU)
    monkeypatch.setattr(offload, "link_to", lambda _device: overlapped)
    return overlapped


def optimised(sizes, take_step):
    """The first weight has no gradient at first, and the second none in between."""
    draws = torch.Generator().manual_seed(0)
    own = [torch.nn.Parameter(torch.randn(size, generator=draws)) for size in sizes]
    optimizer = torch.optim.AdamW(own, fused=True)
    for idle in (0, None, 1, None):
        for at, weight in enumerate(own):
            weight.grad = None if at == idle else torch.randn(weight.shape, generator=draws)
        take_step(optimizer)
    return own, [optimizer.state[weight] for weight in own]


@pytest.mark.parametrize("sizes", [[512] * 64, [512] * 40 + [9000, 9000, 7, 5000]])
def test_the_optimizer_steps_exactly_and_within_the_planned_room(gpu, link, sizes):
    expected = optimised(sizes, torch.optim.AdamW.step)
    with gpu:
        found = optimised(sizes, step_from_host)
        assert all(state["exp_avg"].is_pinned() for state in found[1])
    assert_close(found, expected, atol=0, rtol=0)
    assert gpu.has_overlapped and not gpu.held
    assert gpu.most_held <= 8 * (sum(sizes) / offload.OPTIMIZER_PIECES + max(sizes))


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_a_run_is_the_same_and_resumes(make_config, saved_model, gpu, link, optimizer):
    sections = {
        "model": {"name": saved_model("gpt2", n_embd=64, n_layer=1)},
        "method": {"name": "nlpo", "update_epochs": 1, "mask": {"top_k": 9, "refresh_every": 1}},
        "generation": {"max_new_tokens": 3},
        "optimizer": {"name": optimizer},
    }
    staying = Trainer(make_config(**sections))
    memory = {"offload": ["reference", "mask_policy", "optimizer"]}
    config = make_config(memory=memory, run={"dir": "run"}, **sections)
    expected = [step(staying) for _ in range(3)]
    with gpu:
        moving = Trainer(config)
        found = [step(moving)]
        slabs = len(gpu.slabs)
        found.append(step(moving))
        assert 0 < slabs == len(gpu.slabs)
    moving.checkpoint()
    moving.close()
    with gpu:
        resumed = Trainer(config, resume=True)
        found.append(step(resumed))
    assert found == expected and gpu.has_overlapped
    assert_close(weights(resumed), weights(staying), atol=0, rtol=0)


def test_pinned_memory_is_not_much_more_than_the_tensors(gpu, link):
    """Each of these alone would be rounded up to nearly twice its size."""
    tensors = [torch.rand(33, 130) for _ in range(40)]
    tensors += [torch.rand(5, 9).T, torch.rand(3).bfloat16(), torch.tensor(7), torch.empty(0)]
    before = [(tensor.clone(), tensor.stride()) for tensor in tensors]
    with gpu:
        link.settle(tensors)
    assert_close([(tensor, tensor.stride()) for tensor in tensors], before, atol=0, rtol=0)
    assert all(len(slab).bit_count() == 1 for slab in gpu.slabs)
    assert 1 < sum(map(len, gpu.slabs)) / sum(tensor.nbytes for tensor in tensors) < 1.15


def test_what_cannot_be_pinned_waits_in_ordinary_memory(gpu, link, caplog):
    sizes, gpu.pinnable = [512] * 13, 2**15
    expected = optimised(sizes, torch.optim.AdamW.step)
    with gpu:
        found = optimised(sizes, step_from_host)
        assert {state["exp_avg"].is_pinned() for state in found[1]} == {True, False}
    assert_close(found, expected, atol=0, rtol=0)
    assert caplog.text.count("pinning failed: CUDA error: out of memory") == 1


def test_an_error_leaves_every_tensor_on_the_host(gpu, link):
    tensors = [torch.ones(4) for _ in range(3)]
    with gpu:
        parked = offload.OffloadedWeights(tensors, CPU)
        with pytest.raises(ZeroDivisionError), parked.visiting():
            assert not tensors[0].is_pinned() and 1 / 0
        with pytest.raises(ZeroDivisionError):
            link.work_through([[t] for t in tensors], lambda n: tensors[n].add_(1 / (1 - n)), 99)
        assert all(tensor.is_pinned() for tensor in tensors)
    assert [tensor[0].item() for tensor in tensors] == [2, 1, 1]


def test_overlapped_copies_are_used_if_they_pass_their_trial(gpu, caplog):
    with gpu:
        assert isinstance(offload.overlapped_if_exact(CPU), offload.OverlappedLink)
    assert gpu.has_overlapped and not caplog.text


def test_streams_that_do_not_wait_are_found_out(gpu, monkeypatch, caplog):
    hasty = SimpleNamespace(wait_event=lambda _event: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _device: hasty)
    with gpu:
        assert type(offload.overlapped_if_exact(CPU)) is offload.Link
    assert "other numbers than plain ones" in caplog.text
    assert "memory was freed during a copy" in gpu.races
    gpu.races.clear()


def test_a_device_without_streams_gets_plain_copies(monkeypatch, caplog):
    def refuse(_device):
        raise RuntimeError("operation not supported")

    monkeypatch.setattr(torch.cuda, "Stream", refuse)
    assert type(offload.overlapped_if_exact(CPU)) is offload.Link
    assert "copies are off, which is slower: operation not supported" in caplog.text
