"""A stand-in for CUDA graphs on a CPU: a traced list of operations, run again without Python."""

from traceback import extract_stack
from unittest.mock import patch

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from onetrunk.core.ops import graphs, transfer


class _Undoing(TorchDispatchMode):
    """Recording a real graph computes nothing, so what a trace changes in place is put back."""

    def __init__(self):
        super().__init__()
        self.earlier = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        for value, argument in zip(args, function._schema.arguments, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.earlier.append((value, value.clone()))
        return function(*args, **(kwargs or {}))

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, value in reversed(self.earlier):
            tensor.copy_(value)


def run_and_trace(step, _device):
    def guarded():
        with graphs.RefusingToWait():
            step()

    step()
    # As under a real capture, transformers then does not look at its masks.
    capturing = patch("transformers.utils.import_utils.is_cuda_stream_capturing", lambda: True)
    with capturing, _Undoing():
        return make_fx(guarded)()


def use_traces_as_graphs(monkeypatch):
    """Returns the list of the traces that are made."""
    traces = []

    def record(step, device):
        traces.append(run_and_trace(step, device))
        return traces[-1]

    monkeypatch.setattr(graphs, "has_graphs", lambda _device: True)
    monkeypatch.setattr(graphs, "run_and_record", record)
    return traces


class HostReads(TorchDispatchMode):
    """Counts what would make the host wait for a GPU. `tolist` does not come by here."""

    def __init__(self):
        super().__init__()
        self.count = 0
        self._on_host = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if function is torch.ops.aten.lift_fresh.default:  # a list becomes a tensor
            self.count += not any(f.filename == transfer.__file__ for f in extract_stack())
        # A mask's own answer is a single number that never was on the device.
        is_known = any(arg is answer for arg in args[:1] for answer in self._on_host)
        self.count += not is_known and graphs.waits(function, args, kwargs or {})
        result = function(*args, **(kwargs or {}))
        if is_known or (function is torch.ops.aten.full.default and not args[0]):
            self._on_host.append(result)
        return result
