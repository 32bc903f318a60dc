"""CUDA graphs: a list of operators, run again on the same memory."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fake_cuda.native import library

counts = Counter()  # of captures and replays
_capturing = []


def is_capturing():
    return bool(_capturing)


@contextmanager
def capture(graph, **_options):
    counts["captures"] += 1
    _capturing.append(graph)
    waits = library().count_waits()
    try:
        with graph:
            yield
        if library().count_waits() != waits:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    finally:
        _capturing.pop()
        graph.undo_writes()


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []
        self._overwritten = []
        self._pool = {}  # what was allocated during the capture, which the graph keeps alive

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for value, parameter in zip(args, function._schema.arguments, strict=False):
            if parameter.alias_info and parameter.alias_info.is_write and torch.is_tensor(value):
                self._overwritten.append((value, value.clone()))
        operators = library().count_operators()
        result = function(*args, **kwargs)
        if library().count_operators() != operators:
            inputs = tree_map(self._address_of, (args, kwargs))
            self._calls.append((function, inputs, None if function._schema.is_mutable else result))
        given = set(map(_storage_id, _tensors_in((args, kwargs))))
        self._pool |= {
            _storage_id(t): t for t in _tensors_in(result) if _storage_id(t) not in given
        }
        return result

    def undo_writes(self):
        """A real capture computes nothing."""
        while self._overwritten:
            tensor, value = self._overwritten.pop()
            tensor.copy_(value)

    def replay(self):
        counts["replays"] += 1
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            for function, inputs, outputs in self._calls:
                args, kwargs = tree_map_only(_Address, _Address.read, inputs)
                results = function(*args, **kwargs)
                # The copies are not part of the graph, so they go uncounted.
                operators = library().count_operators()
                for output, result in zip(_tensors_in(outputs), _tensors_in(results), strict=False):
                    output.copy_(result)
                counts["copies"] += library().count_operators() - operators

    def _address_of(self, value):
        is_outside = (
            torch.is_tensor(value) and value.is_cuda and _storage_id(value) not in self._pool
        )
        return _Address(value) if is_outside else value


class _Address:
    """A graph knows where its inputs were, and does not keep them alive."""

    def __init__(self, tensor):
        self._storage = StorageWeakRef(tensor.untyped_storage())
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._dtype = tensor.dtype

    def read(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        assert storage is not None, f"a CUDA graph reads freed memory: {self._view}"
        return torch.empty(0, dtype=self._dtype, device="cuda").set_(storage, *self._view)


def _tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _storage_id(tensor):
    return tensor.untyped_storage()._cdata
