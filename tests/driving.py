"""Ways to drive a Trainer and look inside it."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from onetrunk.model.passes import Scoring


class LiveBytes(TorchDispatchMode):
    """The size of the tensors that were made in this context and are still there."""

    def __init__(self):
        super().__init__()
        self._sizes, self.peak = {}, 0

    @property
    def now(self):
        return sum(self._sizes.values())

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        def storages(values):
            return {
                id(s): s for s in (t.untyped_storage() for t in tree_leaves(values) if _is_dense(t))
            }

        result, given = function(*args, **(kwargs or {})), storages(args)
        for key, storage in storages(result).items():
            if key not in given and key not in self._sizes:
                self._sizes[key] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, key)
        self.peak = max(self.peak, self.now)
        return result


def _is_dense(value):
    return torch.is_tensor(value) and value.layout == torch.strided


def step(trainer):
    rollouts = trainer.generate()
    return trainer.update(rollouts, trainer.score(rollouts))


def network(trainer):
    return trainer._training.trainee.network


def budget(trainer):
    return trainer._training.trainee.budget


def weights(trainer):
    return {name: p.detach().clone() for name, p in network(trainer).named_parameters()}


@torch.no_grad()
def rescored(trainer, sequences, **options):
    temperature = trainer.config.generation.temperature
    options.setdefault("values", not options.get("reference"))
    return network(trainer)(Scoring(sequences, temperature, head_tokens=7, **options))


@torch.no_grad()
def perturb(trainer, scale=0.05):
    """Moves every trainable weight, so that adapters and the value head have an effect."""
    generator = torch.Generator().manual_seed(1)
    for parameter in network(trainer).parameters():
        if parameter.requires_grad:
            parameter += scale * torch.randn(parameter.shape, generator=generator).to(parameter)


def first_gradient(trainer, rollouts=None):
    """What the optimizer is given for the first batch of an update."""
    seen = []

    def note(*_):
        named = network(trainer).named_parameters()
        seen.append({name: p.grad.clone() for name, p in named if p.grad is not None})

    with trainer._training.trainee.engine._optimizer.register_step_pre_hook(note):
        trainer.update(rollouts)
    return seen[0]
