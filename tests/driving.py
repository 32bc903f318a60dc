"""Ways to drive a Trainer and look inside it."""

import weakref
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tiny
from onetrunk.core.types import Scores
from onetrunk.model.network.passes import LogProbPass


def allocated(work):
    """The most bytes that torch's allocator held during `work`, and those it held at the end."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        _result = work()
    events = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    levels = list(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    return max(levels), levels[-1]


def all_scored(per_token):
    return Scores(per_token, {}, torch.ones(len(per_token), dtype=torch.bool))


def step(trainer):
    rollouts = trainer.generate()
    return trainer.update(rollouts, trainer.score(rollouts))


def network(trainer):
    return trainer._training.runner.network


def budget(trainer):
    return trainer._training.runner.budget


def weights(trainer):
    return {name: p.detach().clone() for name, p in network(trainer).named_parameters()}


@torch.no_grad()
def rescored(trainer, sequences, **options):
    temperature = trainer.config.generation.temperature
    options.setdefault("values", not options.get("reference"))
    return network(trainer)(LogProbPass(sequences, temperature, head_tokens=7, **options))


@torch.no_grad()
def perturb(trainer, scale=0.05):
    """Moves every trainable weight, so that adapters and the value head have an effect."""
    generator = torch.Generator().manual_seed(1)
    for parameter in network(trainer).parameters():
        if parameter.requires_grad:
            parameter += scale * torch.randn(parameter.shape, generator=generator).to(parameter)


def first_update(trainer, rollouts=None):
    """The step's metrics, and what the optimizer is given for its first batch."""
    seen = []

    def note(*_):
        named = network(trainer).named_parameters()
        seen.append({name: p.grad.clone() for name, p in named if p.grad is not None})

    with trainer._training.runner.engine._optimizer.register_step_pre_hook(note):
        metrics = trainer.update(rollouts)
    return metrics, seen[0]


def first_gradient(trainer, rollouts=None):
    return first_update(trainer, rollouts)[1]


def count_tokens(module, counter, name):
    """Adds up the positions that pass through a module."""
    module.register_forward_hook(lambda _m, x, _y: counter.update({name: x[0].shape[:-1].numel()}))


class VocabularyRows(TorchDispatchMode):
    """The most rows of vocabulary-wide numbers that are alive at once, backward pass included."""

    WIDE = 1009  # a vocabulary that no other size can be mistaken for

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
            if (
                is_float and tensor.shape[-1:] == (self.WIDE,) and tensor.shape[0] != 32
            ):  # not a weight
                storage = tensor.untyped_storage()
                if id(storage) not in self.alive:
                    self.alive[id(storage)] = tensor.numel() // self.WIDE
                    weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def assert_same_rollouts(found, expected):
    assert found.completion_ids == expected.completion_ids
    for name in ("finished", "logprobs", "unrestricted_logprobs", "entropy", "values"):
        assert_close(getattr(found, name), getattr(expected, name), atol=1e-4, rtol=0)
    assert_close(found.sequences.frozen, expected.sequences.frozen, atol=1e-4, rtol=1e-4)
    if expected.sequences.allowed:
        assert torch.equal(allowed_sets(found.sequences), allowed_sets(expected.sequences))


def allowed_sets(sequences):
    return sequences.allowed.unpack(*sequences.mask.nonzero().T, tiny.VOCABULARY)
